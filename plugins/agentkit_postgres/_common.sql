CREATE TABLE agentkit_format (version integer PRIMARY KEY);

-- A call that must not take effect twice saves its reply here, in the same transaction. If the
-- reply is lost, the client sends the call again and gets the saved one. A client has one slot for
-- each call that it can have in progress, and numbers its calls in increasing order.
CREATE TABLE receipts (
  slot text PRIMARY KEY,
  serial bigint NOT NULL,
  reply text NOT NULL,
  saved_at timestamptz NOT NULL
) WITH (fillfactor = 50);

-- Return the reply of a call that was already made, or null. A call with a lower serial than the
-- saved one arrived late, on a connection that was abandoned, and must not be made either.
CREATE FUNCTION saved_reply(_slot text, _serial bigint) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  -- The first attempt may still be running on another connection.
  PERFORM pg_advisory_xact_lock(hashtextextended(_slot, 0));
  RETURN (SELECT reply FROM receipts WHERE slot = _slot AND serial >= _serial);
END $$;

CREATE FUNCTION save_reply(_slot text, _serial bigint, _reply text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  UPDATE receipts SET serial = _serial, reply = _reply, saved_at = now() WHERE slot = _slot;
  IF NOT FOUND THEN
    INSERT INTO receipts VALUES (_slot, _serial, _reply, now());
  END IF;
  IF _serial = 1 THEN  -- A new client clears away the receipts of those that have gone.
    DELETE FROM receipts WHERE slot = ANY (ARRAY(
      SELECT slot FROM receipts WHERE saved_at < now() - interval '6 hours' FOR UPDATE SKIP LOCKED
    ));
  END IF;
END $$;
