from plumbing.export import cli

cli()
