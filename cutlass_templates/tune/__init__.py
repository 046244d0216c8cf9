"""The autotune loop and its stored winners."""
