"""The actor runtime, the actors, and the service that they implement."""
