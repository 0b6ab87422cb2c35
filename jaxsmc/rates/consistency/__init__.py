"""Statistical checks that the members of a model describe the same distribution."""
