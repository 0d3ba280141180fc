"""The files that the command line reads and writes: tables, hierarchies and the state of scheduled runs."""

from cohercast._tables import optional

optional("pyarrow", "cli")
