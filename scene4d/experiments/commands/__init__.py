"""One module per verb, each with a `run(config, out)`."""
