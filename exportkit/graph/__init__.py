"""The captured program, and the tools that passes and backends use on it."""
