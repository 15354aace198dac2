"""Tables: their rows, dates and numbers, and the series and sentence pairs that they hold."""
