"""Python's `if`, `while` and `for` as blocks of one trace, so that their ways join again.

`rewriter` turns a function's statements into calls of `blocks`, which traces each side or round in line between
markers, and has `merging` unite what they leave behind. `stage` decides which functions are rewritten.
"""
