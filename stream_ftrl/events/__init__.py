"""From the bytes of JSON records to ids, times and hashed features.

No record becomes Python objects. Kernels read its bytes where they lie, in three steps:

1. `scanner` checks the record, and notes on a *tape* where each of its values is. `layouts` writes
   the same tape faster, for a record that looks like earlier ones.
2. `decoder` reads what the join needs: whether the event counts (`filters`), its id (`ids`) and its
   time (`times`). It also splits a list of shown items into one event for each (`slates`).
   `arrays` hands it the elements of a record that is a batch of events.
3. `hasher` turns a record that the join has kept into a row of hashed features (`row`), by the
   rules of `features`. `stream_hasher` does the same for the trainer, and `candidates` for ranking.

A bad record raises nothing. It gets a number from `parse_errors`, which `explaining` puts in words.
"""
