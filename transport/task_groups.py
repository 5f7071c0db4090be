"""Task groups wrap what their tasks raise, and callers want the exception itself."""


def first_cause(fault: Exception) -> Exception:
    while isinstance(fault, ExceptionGroup):
        fault = fault.exceptions[0]
    return fault
