indexes:

- kind: Task
  properties:
  - name: owner
  - name: priority
    direction: desc
