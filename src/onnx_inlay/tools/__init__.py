"""The jobs behind the commands that are neither loading nor compiling."""
