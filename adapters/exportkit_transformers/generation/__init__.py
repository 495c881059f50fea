"""transformers' `generate`: the step that a file holds, and the library's own search run over that file."""
