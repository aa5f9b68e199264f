"""Reading and writing images, volumes, audio, video and tables with their metadata."""
