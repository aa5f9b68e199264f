"""MP4, Matroska and other containers of audio and video streams, through PyAV."""
