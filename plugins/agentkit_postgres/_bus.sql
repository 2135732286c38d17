-- A box is a mailbox ('m:NAME') or a subscription ('s:READER'). A node is a bus that has boxes
-- open, and a reader ('NODE:NUMBER') is one open box of a node. Whoever changes the readers or the
-- messages of a box first locks its row in `boxes`.

CREATE TABLE nodes (
  id text PRIMARY KEY,
  expires_at timestamptz NOT NULL
) WITH (fillfactor = 50);

CREATE TABLE boxes (
  id text PRIMARY KEY,
  capacity bigint NOT NULL,
  is_private boolean NOT NULL,  -- It has one reader, and its messages end with that reader.
  topic text,
  full_since timestamptz
) WITH (fillfactor = 50);
CREATE INDEX ON boxes (topic);

CREATE TABLE readers (
  id text PRIMARY KEY,
  node text NOT NULL,
  box text NOT NULL,
  last_call bigint NOT NULL DEFAULT 0,  -- A call with a lower number arrived late, and is ignored.
  waiting_since timestamptz
) WITH (fillfactor = 50);
CREATE INDEX ON readers (node);
CREATE INDEX ON readers (box);

-- The messages that have not been handled. A request has a `refusal`, which goes to `reply_box`
-- if the request's own box closes first.
CREATE TABLE messages (
  box text NOT NULL,
  id bigint GENERATED ALWAYS AS IDENTITY,
  held_by text,
  failures integer NOT NULL DEFAULT 0,
  body bytea NOT NULL,
  reply_box text,
  refusal bytea,
  PRIMARY KEY (box, id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
CREATE INDEX ON messages (held_by) WHERE held_by IS NOT NULL;

-- The last 1,000 messages that nobody could handle.
CREATE TABLE dead_letters (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  box text NOT NULL,
  reason text NOT NULL,
  body bytea NOT NULL,
  added_at timestamptz NOT NULL DEFAULT now()
);

-- A node counts as dead if its lease ended before the time that this returns. Just after an
-- outage every lease has ended, so nobody counts as dead until the others could reconnect.
CREATE FUNCTION lease_cutoff(_lease float8, _is_stable boolean) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
  SELECT CASE WHEN _is_stable AND pg_postmaster_start_time() < now() - _lease * interval '1 second'
    THEN now() ELSE '-infinity' END
$$;

CREATE FUNCTION renew_lease(_node text, _lease float8) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO nodes VALUES (_node, clock_timestamp() + _lease * interval '1 second')
    ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at;
END $$;

CREATE FUNCTION bus_notify(_readers text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM pg_notify('agentkit_' || split_part(reader, ':', 1), reader)
    FROM unnest(_readers) reader WHERE reader IS NOT NULL;
END $$;

-- Choose the reader to wake for a new message: the one that has waited longest, if any.
CREATE FUNCTION choose_reader(_box text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  _reader text;
BEGIN
  UPDATE readers SET waiting_since = NULL WHERE id = (
    SELECT id FROM readers WHERE box = _box AND waiting_since IS NOT NULL
    ORDER BY waiting_since LIMIT 1
  ) RETURNING id INTO _reader;
  RETURN _reader;
END $$;

CREATE FUNCTION wake_if_unread(_box text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  IF EXISTS (SELECT FROM messages WHERE box = _box AND held_by IS NULL) THEN
    PERFORM bus_notify(ARRAY[choose_reader(_box)]);
  END IF;
END $$;

CREATE FUNCTION bus_set_aside(_box text, _id bigint, _reason text) RETURNS void
LANGUAGE plpgsql /* settings */ AS $$
DECLARE
  _newest bigint;
BEGIN
  PERFORM FROM boxes WHERE id = _box FOR UPDATE;
  WITH removed AS (DELETE FROM messages WHERE box = _box AND id = _id RETURNING body)
    INSERT INTO dead_letters (box, reason, body) SELECT _box, _reason, body FROM removed
    RETURNING id INTO _newest;
  DELETE FROM dead_letters WHERE id <= _newest - 1000;
END $$;

-- Try to add a message to a box. The outcome is 'sent', 'unknown' or 'full', or 'stalled' once the
-- box has been full and unread for `_patience` seconds. `wake` is a reader that should be told.
CREATE FUNCTION offer(
  _box text, _body bytea, _reply_box text, _refusal bytea, _patience float8, _cutoff timestamptz,
  OUT outcome text, OUT wake text
) LANGUAGE plpgsql AS $$
DECLARE
  _row boxes;
  _is_alive boolean;
BEGIN
  SELECT * INTO _row FROM boxes WHERE id = _box FOR UPDATE;
  _is_alive := EXISTS (
    SELECT FROM readers r
    WHERE r.box = _box AND (SELECT expires_at FROM nodes WHERE id = r.node) > _cutoff
  );
  -- A silent subscriber may only be slow, so it gets messages for as long as they fit.
  IF _row.id IS NULL OR (NOT _is_alive AND _row.topic IS NULL) THEN
    outcome := 'unknown';
  ELSIF (SELECT count(*) FROM messages WHERE box = _box AND held_by IS NULL) < _row.capacity THEN
    INSERT INTO messages (box, body, reply_box, refusal) VALUES (_box, _body, _reply_box, _refusal);
    outcome := 'sent';
    wake := choose_reader(_box);
  ELSIF NOT _is_alive THEN
    outcome := 'unknown';
  ELSIF _row.full_since IS NULL THEN
    UPDATE boxes SET full_since = clock_timestamp() WHERE id = _box;
    outcome := 'full';
  ELSIF _row.full_since > clock_timestamp() - _patience * interval '1 second' THEN
    outcome := 'full';
  ELSE
    outcome := 'stalled';
  END IF;
END $$;

-- When a mailbox closes, send a failure to everyone who is waiting for a reply from it.
CREATE FUNCTION refuse_requests(_box text, _except bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  _request record;
  _offer record;
BEGIN
  FOR _request IN
    SELECT id, reply_box, refusal FROM messages
    WHERE box = _box AND reply_box IS NOT NULL AND id IS DISTINCT FROM _except
    ORDER BY reply_box, id
  LOOP
    _offer := offer(_request.reply_box, _request.refusal, NULL, NULL, 0, '-infinity');
    IF _offer.outcome = 'sent' THEN
      DELETE FROM messages WHERE box = _box AND id = _request.id;
      PERFORM bus_notify(ARRAY[_offer.wake]);
    END IF;
  END LOOP;
END $$;

-- Unregister a reader, give back what it holds, and close its box if it was the last reader.
-- If `_attempts` is given, the reader failed on the oldest message that it holds, which is set
-- aside once that has happened so many times.
CREATE FUNCTION remove_reader(_reader text, _attempts integer, _refuse boolean, _current bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  _box text := (SELECT box FROM readers WHERE id = _reader);
  _is_private boolean;
  _failed record;
BEGIN
  SELECT is_private INTO _is_private FROM boxes WHERE id = _box FOR UPDATE;
  DELETE FROM readers WHERE id = _reader;
  IF NOT FOUND THEN
    RETURN;
  END IF;
  IF _attempts IS NOT NULL THEN
    UPDATE messages SET failures = failures + 1
      WHERE box = _box AND id = (SELECT min(id) FROM messages WHERE held_by = _reader)
      RETURNING id, failures INTO _failed;
    IF _failed.failures >= _attempts THEN
      PERFORM bus_set_aside(
        _box, _failed.id, _failed.failures || ' readers failed or died while handling it');
    END IF;
  END IF;
  UPDATE messages SET held_by = NULL WHERE held_by = _reader;
  IF EXISTS (SELECT FROM readers WHERE box = _box) THEN
    PERFORM wake_if_unread(_box);
    RETURN;
  END IF;
  DELETE FROM boxes WHERE id = _box;
  IF _refuse THEN
    PERFORM refuse_requests(_box, _current);
  END IF;
  IF _is_private THEN
    DELETE FROM messages WHERE box = _box;
  END IF;
END $$;

-- Offer a message to some boxes, or to the subscribers of a topic if `_boxes` is null. The result
-- is a JSON list, with the box, the outcome and the reader to wake for each of them.
--
-- The caller notifies those readers afterwards. A NOTIFY in this transaction would hold a lock on
-- the whole server until the message had reached the disk.
CREATE FUNCTION bus_send(
  _slot text, _serial bigint, _is_retry boolean, _boxes text[], _topic text,
  _body bytea, _reply_box text, _refusal bytea, _patience float8, _lease float8, _is_stable boolean
) RETURNS text LANGUAGE plpgsql /* settings */ AS $$
DECLARE
  _reply text := saved_reply(_slot, _serial);
  _cutoff timestamptz := lease_cutoff(_lease, _is_stable AND NOT _is_retry);
  _outcomes json[] := '{}';
  _has_sent boolean := false;
  _box text;
  _offer record;
BEGIN
  IF _reply IS NOT NULL THEN
    RETURN _reply;
  END IF;
  IF _boxes IS NULL THEN
    _boxes := ARRAY(SELECT id FROM boxes WHERE topic = _topic ORDER BY id);
  END IF;
  FOREACH _box IN ARRAY _boxes LOOP
    _offer := offer(_box, _body, _reply_box, _refusal, _patience, _cutoff);
    _outcomes := _outcomes || json_build_array(_box, _offer.outcome, _offer.wake);
    _has_sent := _has_sent OR _offer.outcome = 'sent';
    IF _offer.outcome = 'unknown' AND _topic IS NOT NULL THEN
      -- End the subscription, so that a node which comes back learns that it missed messages.
      PERFORM remove_reader(substr(_box, 3), NULL, false, NULL);
    END IF;
  END LOOP;
  _reply := array_to_json(_outcomes);
  IF _has_sent OR _is_retry THEN
    PERFORM save_reply(_slot, _serial, _reply);
  END IF;
  RETURN _reply;
END $$;

-- Register a reader of a box. The result says whether it was not registered before.
CREATE FUNCTION bus_join(
  _node text, _lease float8,
  _reader text, _box text, _capacity bigint, _is_private boolean, _topic text
) RETURNS boolean LANGUAGE plpgsql /* settings */ AS $$
BEGIN
  PERFORM renew_lease(_node, _lease);
  INSERT INTO boxes VALUES (_box, _capacity, _is_private, _topic)
    ON CONFLICT (id) DO UPDATE SET is_private = boxes.is_private OR excluded.is_private;
  INSERT INTO readers (id, node, box) VALUES (_reader, _node, _box) ON CONFLICT DO NOTHING;
  RETURN FOUND;
END $$;

-- Delete the messages that a reader has handled, and give it up to `_count` more. What it already
-- holds is given out again, so a lost reply loses nothing. If there are none, the reader is
-- marked as waiting. A count of 0 means that it has stopped waiting. One row of nulls means that
-- the reader is not registered.
CREATE FUNCTION bus_fetch(_reader text, _box text, _call bigint, _handled text[], _count integer)
RETURNS TABLE (message_id bigint, message_body bytea) LANGUAGE plpgsql /* settings */ AS $$
DECLARE
  _last_call bigint;
  _bytes bigint := 0;
BEGIN
  PERFORM FROM boxes WHERE id = _box FOR UPDATE;
  DELETE FROM messages WHERE box = _box AND id = ANY (_handled::bigint[]);
  SELECT last_call INTO _last_call FROM readers WHERE id = _reader;
  IF NOT FOUND THEN
    RETURN NEXT;
    RETURN;
  ELSIF _last_call > _call THEN
    RETURN;
  END IF;
  UPDATE messages SET held_by = NULL WHERE held_by = _reader;
  FOR message_id, message_body IN
    SELECT id, body FROM messages WHERE box = _box AND held_by IS NULL ORDER BY id LIMIT _count
  LOOP
    UPDATE messages SET held_by = _reader WHERE box = _box AND id = message_id;
    RETURN NEXT;
    _bytes := _bytes + 1 + length(message_body);
    EXIT WHEN _bytes > 262144;
  END LOOP;
  UPDATE readers
    SET last_call = _call, waiting_since = CASE WHEN _count > 0 AND _bytes = 0 THEN now() END
    WHERE id = _reader;
  IF _count > 0 THEN
    UPDATE boxes SET full_since = NULL WHERE id = _box AND full_since IS NOT NULL;
  ELSE
    PERFORM wake_if_unread(_box);
  END IF;
END $$;

-- Unregister a reader. `_current` is the message that it was given and has not handled, if any,
-- and `_attempts` is given if it failed on that message.
CREATE FUNCTION bus_leave(_reader text, _handled text[], _current bigint, _attempts integer)
RETURNS void LANGUAGE plpgsql /* settings */ AS $$
DECLARE
  _box text := (SELECT box FROM readers WHERE id = _reader);
BEGIN
  PERFORM FROM boxes WHERE id = _box FOR UPDATE;
  DELETE FROM messages WHERE box = _box AND id = ANY (_handled::bigint[]);
  PERFORM remove_reader(_reader, _attempts, true, _current);
END $$;

-- Renew a node's lease, and list its readers. The notification shows that its listener works.
CREATE FUNCTION bus_heartbeat(_node text, _lease float8) RETURNS SETOF text
LANGUAGE plpgsql /* settings */ AS $$
BEGIN
  -- A lost heartbeat does no harm, and this keeps the lock that NOTIFY takes very short.
  SET LOCAL synchronous_commit = off;
  PERFORM renew_lease(_node, _lease);
  PERFORM pg_notify('agentkit_' || _node, '');
  RETURN QUERY SELECT id FROM readers WHERE node = _node;
END $$;

-- Remove the readers of dead nodes. Such a node loses its shared mailboxes at once. Its private
-- boxes are kept for six more leases, since it may only be slow.
CREATE FUNCTION bus_evict(_lease float8, _attempts integer) RETURNS void
LANGUAGE plpgsql /* settings */ AS $$
DECLARE
  _cutoff timestamptz := lease_cutoff(_lease, true);
  _node record;
  _reader text;
BEGIN
  FOR _node IN
    SELECT id, expires_at < now() - 6 * _lease * interval '1 second' AS is_gone
    FROM nodes WHERE expires_at < _cutoff FOR UPDATE SKIP LOCKED
  LOOP
    FOR _reader IN
      SELECT r.id FROM readers r
      WHERE r.node = _node.id
        AND (_node.is_gone OR NOT (SELECT is_private FROM boxes WHERE id = r.box))
      ORDER BY r.box
    LOOP
      PERFORM remove_reader(_reader, _attempts, false, NULL);
    END LOOP;
    DELETE FROM nodes WHERE id = _node.id AND NOT EXISTS (SELECT FROM readers WHERE node = _node.id);
  END LOOP;
END $$;

-- List those readers of a node for which there is a message.
CREATE FUNCTION bus_poll(_node text) RETURNS SETOF text
LANGUAGE plpgsql STABLE /* settings */ AS $$
BEGIN
  RETURN QUERY SELECT r.id FROM readers r
    WHERE r.node = _node
      AND (SELECT true FROM messages WHERE box = r.box AND held_by IS NULL LIMIT 1);
END $$;
