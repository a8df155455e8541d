"""Files and data frames of rows: read as Arrow columns, and written as the JSON of live events.

`table` reads columns, `layout` says which are features, `survey` how their text is read, and
`columns` writes the events. `labelled` and `feed` put them in order for learning.
"""
