"""The release. The package's metadata is read from here."""

VERSION = "0.1.0"
