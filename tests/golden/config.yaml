name: golden
features:
  "*": category
  position: {kind: category, linear_only: true}
  price: {kind: number, transform: log}
  score: number
  user.age: {kind: number, buckets: [18, 35.5]}
  tags: {kind: list, max_items: 2}
  site_by_age: {kind: cross, of: [site, user.age]}
  debug: ignore
join: {window: 20s, grace: 10s}
sampling: {negative_rate: 0.5}
model: {factors: 8, interactions: {min_count: 2, deviation: 0.3}, admission: {kind: bloom, min_count: 2, filter_size: 1KiB}}
weights: {gate: {enabled: false}}
metrics: {window: 100}
