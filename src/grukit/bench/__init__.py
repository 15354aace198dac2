"""`grukit bench`: `sections` says what is compared, `peers` make the calls, `runner` and `worker` measure them."""
