"""The functions that write each of kqat's operators as LiteRT's."""
