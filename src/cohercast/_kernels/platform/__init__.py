"""What depends on the processor or the operating system."""
