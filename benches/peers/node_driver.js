// @google-cloud/datastore, with a promise for each caller. benches/speed/peers.rs runs it.

const assert = require("node:assert");
const { Datastore } = require("@google-cloud/datastore");

const call = process.argv[2];
const [callers, entitiesPerCall, seconds] = process.argv.slice(3).map(Number);

// The same as `Task` in benches/speed/models.rs.
const data = {
  points: 1234567,
  priority: 4,
  title: "Write the quarterly report",
  owner: "user-12345",
  status: "in-progress",
  notes: "n".repeat(200),
  progress: 0.625,
  done: false,
  created: new Date(1700000000123),
  tags: ["work", "finance", "urgent"],
};
const excludeFromIndexes = Object.keys(data).map((name) => (name === "tags" ? "tags[]" : name));

const datastore = new Datastore({ projectId: process.env.GOOGLE_CLOUD_PROJECT });
let nextId = 5e15;
const key = () => datastore.key(["Task", nextId++]);
const entity = () => ({ key: key(), data, excludeFromIndexes });
const many = (make) => Array.from({ length: entitiesPerCall }, make);

const calls = {
  get: async () => assert.ok((await datastore.get(key()))[0]),
  put: () => datastore.save(entity()),
  get_all: async () => assert.equal((await datastore.get(many(key)))[0].length, entitiesPerCall),
  put_all: () => datastore.save(many(entity)),
  scan: async () => {
    let rows = 0;
    for await (const _ of datastore.createQuery("Task").runStream()) rows++;
    assert.equal(rows, entitiesPerCall);
  },
};

async function run(seconds) {
  const end = performance.now() + seconds * 1000;
  const latencies = [];
  const before = process.cpuUsage();
  const caller = async () => {
    do {
      const started = performance.now();
      await calls[call]();
      latencies.push(performance.now() - started);
    } while (performance.now() < end);
  };
  await Promise.all(Array.from({ length: callers }, caller));
  const { user, system } = process.cpuUsage(before);
  const median = latencies.sort((a, b) => a - b)[latencies.length >> 1];
  return [(user + system) / latencies.length / entitiesPerCall, median * 1000];
}

// The first run warms up.
run(seconds)
  .then(() => run(seconds))
  .then((figures) => console.log(figures.join(" ")));
