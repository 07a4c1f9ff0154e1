"""The same work in other libraries, to check and time fedward against."""
