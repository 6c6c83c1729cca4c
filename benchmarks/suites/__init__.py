"""Each module yields its `Case`s from `cases()`."""
