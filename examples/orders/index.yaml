indexes:

- kind: Order
  properties:
  - name: status
  - name: ~shard~placed
    direction: desc

- kind: Order
  properties:
  - name: status
  - name: total_cents
    direction: desc
