- id: opkiln-check
  name: opkiln generate --check
  description: Fails if a generated package does not match its schema. Give the schema and --out as args.
  entry: opkiln generate --check
  language: python
  pass_filenames: false
  # A deleted file, or a newer opkiln, also makes a package stale.
  always_run: true
