"""tiletune inside other libraries. Each module imports its library, so none is loaded unasked."""
