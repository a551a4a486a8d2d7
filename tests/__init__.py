"""The test suite. As a regular package, it takes precedence over a `tests` package that a dependency installs."""
