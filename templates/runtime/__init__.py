"""The support code of a generated package. `gen` copies each module as it is, so they also run on Python 3.9."""
