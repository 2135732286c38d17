-- Keys and data are UTF-8 in bytea columns. Unlike text, bytea can hold NUL, and it sorts in code
-- point order under every collation. To read one, use convert_from(key, 'UTF8').
--
-- An index entry has a size limit, so `key` holds only the first 1,024 bytes of a key. What is
-- left goes into `rest`, and its hash completes the primary key. Both are empty for most keys.

CREATE TABLE entries (
  key bytea NOT NULL,
  rest_hash bytea NOT NULL,
  rest bytea NOT NULL,
  version bigint NOT NULL,
  data bytea NOT NULL,
  PRIMARY KEY (key, rest_hash)
) WITH (
  fillfactor = 85,
  -- Leases, timers and queues put and delete many small keys, which listings must step over
  -- until they have been vacuumed.
  autovacuum_vacuum_scale_factor = 0.02,
  autovacuum_vacuum_threshold = 1000
);

CREATE TABLE items (
  key bytea NOT NULL,
  rest_hash bytea NOT NULL,
  rest bytea NOT NULL,
  position bigint NOT NULL,
  data bytea NOT NULL,
  PRIMARY KEY (key, rest_hash, position)
);

CREATE SEQUENCE revision;

CREATE FUNCTION key_start(_key bytea) RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
  SELECT substr(_key, 1, 1024)
$$;

CREATE FUNCTION key_rest(_key bytea) RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
  SELECT substr(_key, 1025)
$$;

CREATE FUNCTION key_rest_hash(_key bytea) RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN length(_key) > 1024 THEN sha256(substr(_key, 1025)) ELSE ''::bytea END
$$;

CREATE FUNCTION store_get(_key bytea) RETURNS TABLE (version bigint, data bytea)
LANGUAGE plpgsql STABLE /* settings */ AS $$
BEGIN
  RETURN QUERY SELECT e.version, e.data FROM entries e
    WHERE e.key = key_start(_key) AND e.rest_hash = key_rest_hash(_key);
END $$;

-- List the values from the key `_first` up to, but not including, the key `_end`.
CREATE FUNCTION store_list(_first bytea, _end bytea, _limit bigint)
RETURNS TABLE (key bytea, version bigint, data bytea)
LANGUAGE plpgsql STABLE SET enable_sort = off /* settings */ AS $$
BEGIN
  RETURN QUERY SELECT e.key || e.rest, e.version, e.data FROM entries e
    WHERE e.key BETWEEN key_start(_first) AND key_start(_end)
      AND e.key || e.rest >= _first AND e.key || e.rest < _end
    ORDER BY e.key, e.rest LIMIT _limit;
END $$;

CREATE FUNCTION store_read(_key bytea, _start bigint, _limit bigint) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE /* settings */ AS $$
BEGIN
  RETURN QUERY SELECT data FROM items
    WHERE key = key_start(_key) AND rest_hash = key_rest_hash(_key) AND position >= _start
    ORDER BY position LIMIT _limit;
END $$;

-- List the keys of logs in the order of the index, from the one that follows `_after`, or from
-- the first if that is null. It steps from key to key, without reading the items between them.
CREATE FUNCTION store_log_keys(_after bytea, _limit integer) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE /* settings */ AS $$
DECLARE
  _position bigint := CASE WHEN _after IS NULL THEN -1 ELSE 9223372036854775807 END;
BEGIN
  _after := coalesce(_after, '');
  FOR _count IN 1 .. _limit LOOP
    SELECT key || rest INTO _after FROM items
      WHERE (key, rest_hash, position) > (key_start(_after), key_rest_hash(_after), _position)
      ORDER BY key, rest_hash, position LIMIT 1;
    EXIT WHEN NOT FOUND;
    RETURN NEXT _after;
    _position := 9223372036854775807;
  END LOOP;
END $$;

-- Lock keys until the transaction ends, whether or not they exist. The locks are taken in one
-- order, so commits cannot deadlock, and commits on different keys do not wait for each other.
-- The server has room for only a few thousand locks, so a very large commit locks the whole
-- store instead.
CREATE FUNCTION lock_keys(_keys bytea[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  _store bigint := 'entries'::regclass::oid;
  _locks bigint[] := ARRAY(
    SELECT DISTINCT hashtextextended(encode(key, 'hex'), _store) FROM unnest(_keys) key ORDER BY 1
  );
BEGIN
  IF cardinality(_locks) > 256 THEN
    PERFORM pg_advisory_xact_lock(hashtextextended('store', _store));
  ELSE
    PERFORM pg_advisory_xact_lock_shared(hashtextextended('store', _store));
    PERFORM pg_advisory_xact_lock(lock) FROM unnest(_locks) lock;
  END IF;
END $$;

CREATE FUNCTION put_entry(_key bytea, _version bigint, _data bytea) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO entries VALUES (key_start(_key), key_rest_hash(_key), key_rest(_key), _version, _data)
    ON CONFLICT (key, rest_hash) DO UPDATE SET version = excluded.version, data = excluded.data;
END $$;

CREATE FUNCTION log_length(_key bytea) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
  RETURN coalesce((
    SELECT position + 1 FROM items WHERE key = key_start(_key) AND rest_hash = key_rest_hash(_key)
    ORDER BY position DESC LIMIT 1
  ), 0);
END $$;

-- The client sends a list as the text of an array, which is much cheaper for it to encode. It joins
-- byte strings together, and sends a list of their sizes. This function splits them again.
CREATE FUNCTION split_bytes(_joined bytea, _sizes text) RETURNS bytea[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  _parts bytea[] := '{}';
  _start integer := 1;
  _size integer;
BEGIN
  FOREACH _size IN ARRAY _sizes::integer[] LOOP
    _parts := array_append(_parts, substr(_joined, _start, _size));
    _start := _start + _size;
  END LOOP;
  RETURN _parts;
END $$;

-- Apply writes, each of which has a kind, an expectation, a key and data. An append is given as
-- a 'length', which has its expectation, and an 'append' for each item. The result is the
-- revision, or minus the number of the first write whose expectation failed.
CREATE FUNCTION store_commit(
  _slot text, _serial bigint, _is_retry boolean,
  _kind_list text, _expectation_list text,
  _joined_keys bytea, _key_sizes text, _joined_data bytea, _data_sizes text
) RETURNS bigint LANGUAGE plpgsql /* settings */ AS $$
DECLARE
  _result bigint := saved_reply(_slot, _serial);
  _kinds text[] := _kind_list::text[];
  _expected numeric[] := _expectation_list::numeric[];
  _keys bytea[] := split_bytes(_joined_keys, _key_sizes);
  _data bytea[] := split_bytes(_joined_data, _data_sizes);
  _key bytea;
  _found bigint;
BEGIN
  IF _result IS NOT NULL THEN
    RETURN _result;
  END IF;
  PERFORM lock_keys(_keys);

  FOR _at IN 1 .. cardinality(_keys) LOOP
    CONTINUE WHEN _expected[_at] IS NULL;
    _key := _keys[_at];
    IF _kinds[_at] = 'length' THEN
      _found := log_length(_key);
    ELSE
      SELECT version INTO _found FROM entries
        WHERE key = key_start(_key) AND rest_hash = key_rest_hash(_key);
    END IF;
    IF coalesce(_found, 0) <> _expected[_at] THEN
      IF _is_retry THEN  -- The first attempt may yet arrive, and must not succeed after this.
        PERFORM save_reply(_slot, _serial, (-_at)::text);
      END IF;
      RETURN -_at;
    END IF;
  END LOOP;

  -- The revision is drawn while the keys are locked, so the versions of each key only grow.
  IF 'put' = ANY (_kinds) THEN
    _result := nextval('revision');
  ELSE
    SELECT CASE WHEN is_called THEN last_value ELSE 0 END INTO _result FROM revision;
  END IF;
  IF 'check' = ALL (_kinds) THEN  -- Nothing is written, so there is no need to wait for the disk.
    RETURN _result;
  END IF;

  FOR _at IN 1 .. cardinality(_keys) LOOP
    _key := _keys[_at];
    IF _kinds[_at] = 'put' THEN
      PERFORM put_entry(_key, _result, _data[_at]);
    ELSIF _kinds[_at] = 'append' THEN
      _found := log_length(_key);
      INSERT INTO items
        VALUES (key_start(_key), key_rest_hash(_key), key_rest(_key), _found, _data[_at]);
    ELSIF _kinds[_at] = 'delete' THEN
      DELETE FROM entries WHERE key = key_start(_key) AND rest_hash = key_rest_hash(_key);
      DELETE FROM items WHERE key = key_start(_key) AND rest_hash = key_rest_hash(_key);
    END IF;
  END LOOP;
  PERFORM save_reply(_slot, _serial, _result::text);
  RETURN _result;
END $$;

-- Write values with the versions that another store gave them, and make every later revision
-- higher than `_revision`.
CREATE FUNCTION store_import(
  _revision bigint, _version_list text,
  _joined_keys bytea, _key_sizes text, _joined_data bytea, _data_sizes text
) RETURNS void LANGUAGE plpgsql /* settings */ AS $$
DECLARE
  _versions bigint[] := _version_list::bigint[];
  _keys bytea[] := split_bytes(_joined_keys, _key_sizes);
  _data bytea[] := split_bytes(_joined_data, _data_sizes);
BEGIN
  PERFORM pg_advisory_xact_lock(hashtextextended('store', 'entries'::regclass::oid::bigint));
  PERFORM setval('revision', greatest(last_value, _revision)) FROM revision;
  FOR _at IN 1 .. cardinality(_keys) LOOP
    PERFORM put_entry(_keys[_at], _versions[_at], _data[_at]);
  END LOOP;
END $$;
