"""Tools, resources and prompts: their decorators, argument validation, results and registry."""
