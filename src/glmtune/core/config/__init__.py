"""Turn flags, YAML and arguments into validated options. Start with `command_options`."""
