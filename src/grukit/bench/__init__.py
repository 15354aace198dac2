"""The benchmark. `sections` says what is compared, `peers` makes the calls, and `runner` and `worker` time them."""
