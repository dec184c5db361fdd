"""The only code that reads and writes records and log archives."""
