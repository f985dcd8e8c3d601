"""The XLA back end. It needs jaxlib, which is imported when a device is first asked for."""
