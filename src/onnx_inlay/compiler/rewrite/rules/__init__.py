"""One file for each rule or family. docs/rules.md shows how to add one."""
