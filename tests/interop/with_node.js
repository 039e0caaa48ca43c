// @google-cloud/datastore's side of the tests in mod.rs.
const assert = require('node:assert/strict');
const {Datastore, PropertyFilter} = require('@google-cloud/datastore');

const [projectId, step, link] = process.argv.slice(2);
const client = new Datastore({projectId});
const key = name => client.key(['Thing', name]);
const excludeFromIndexes = ['body', 'data', 'home.note', 'visits[].note'];

const sample = score => ({
  score,
  name: 'naïve',
  body: 'x'.repeat(2000),
  ratio: 2.0,
  done: true,
  nothing: null,
  data: Buffer.from([0, 255]),
  at: new Date('2020-01-02T03:04:05.678Z'),
  place: client.geoPoint({latitude: 1.5, longitude: -2.5}),
  owner: client.key(['Owner', 7]),
  tags: ['a', 'b'],
  empty: [],
  home: {city: 'Oslo', note: 'n'},
  visits: ['Rome', 'Bern'].map(city => ({city, note: 'n'})),
});

// The client reads a geo point as a plain object, and a key's ID as a string.
const plain = ({place, owner, ...rest}) => ({
  ...Object.fromEntries(Object.entries(rest)),
  place: place.value ?? place,
  owner: owner.path.map(String),
});

async function found(name, value) {
  const [rows] = await client.createQuery('Thing').filter(new PropertyFilter(name, '=', value)).run();
  return rows.map(row => row[client.KEY].name).sort();
}

async function write() {
  await client.save({key: key('theirs'), data: sample(1), excludeFromIndexes});
  const [text] = await client.keyToLegacyUrlSafe(key('theirs'), 's~');
  console.log(text);
}

async function check() {
  for (const [name, score] of [['theirs', 2], ['ours', 1]]) {
    const [entity] = await client.get(key(name));
    assert.deepEqual(plain(entity), plain(sample(score)));
    assert.deepEqual(await found('score', score), [name]);
  }
  const filters = ['name', 'done', 'nothing', 'at', 'owner'].map(name => [name, sample(0)[name]]);
  // The emulator cannot filter on the structs in a list, whoever wrote them.
  filters.push(['tags', 'b'], ['home.city', 'Oslo']);
  for (const [name, value] of filters) {
    assert.deepEqual(await found(name, value), ['ours', 'theirs'], name);
  }
  // Each is found in the form in which it was written.
  assert.deepEqual(await found('ratio', 2), ['theirs']);
  assert.deepEqual(await found('ratio', client.double(2)), ['ours']);

  const ourKey = client.keyFromLegacyUrlsafe(link);
  const [ours] = await client.get(ourKey);
  const data = {...ours, score: 3, place: client.geoPoint(ours.place)};
  await client.save({key: ourKey, data, excludeFromIndexes});
}

(step === 'write' ? write : check)();
