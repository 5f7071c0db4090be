"""Users' values as JSON text: exact, or refused with the cause."""
