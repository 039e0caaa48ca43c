// Has Node's client store values of whatever type came to hand. Usage: write_node.js PROJECT
const {Datastore} = require('@google-cloud/datastore');

const client = new Datastore({projectId: process.argv[2]});
const pick = (n, ...values) => values[n % values.length];

const event = n => ({
  key: client.key(pick(n, ['Event'], ['Event', `e/${n}`], ['Keeper', 'k1', 'Event'])),
  excludeFromIndexes: ['data', 'visits[].note', ...pick(n, [], ['sometimesIndexed'])],
  excludeLargeProperties: true,
  data: {
    ratio: pick(n, 2.0, 2.5, -0.5),
    id: pick(n, 1, '1', true, {deep: [1]}, [1, 'a']),
    body: 'x'.repeat(pick(n, 10, 2000)),
    data: Buffer.from([0, 255, n]),
    at: new Date(1600000000123 + n),
    place: client.geoPoint({latitude: 0, longitude: -2.5}),
    owner: client.key(['Owner', 7]),
    empty: [],
    nothing: null,
    gaps: [1, null, 3],
    sometimesIndexed: n,
    home: pick(n, {city: 'Oslo', geo: {lat: 1}}, {city: null}, {}, null),
    visits: ['Rome', 'Bern'].map(city => ({city, note: 'n', ...pick(n, {}, {stars: 4.5})})),
    counts: Object.fromEntries([1, 2, 3].map(part => [`user${3 * n + part}`, part])),
    'user-name': 'a',
    user_name: 'b',
    '1st': 1,
    self: 'me',
    名前: '\u001b[31m',
    '"] fn main() {} //\n```\npanic!()\n```\u202e': 1,
    ...pick(n, {}, {legacy: 1, 'legacy.part': 2}),
  },
});

client.save(Array.from({length: 30}, (_, n) => event(n)));
