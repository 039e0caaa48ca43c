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

- kind: Order
  properties:
  - name: status
  - name: ~shard~placed

- kind: Order
  properties:
  - name: ~scope~customer~placed
  - name: __key__
    direction: desc

- kind: Order
  properties:
  - name: total_cents
  - name: __key__
    direction: desc

- kind: Order
  properties:
  - name: status
  - name: total_cents
  - name: __key__
    direction: desc
