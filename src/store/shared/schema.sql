-- Format version 1. A change here is a new version, and needs a migration.
-- `uuid` is used as a sortable 16-byte number: a rank is its order, then its sequence number.

CREATE TABLE humpyard_format (version integer NOT NULL);
INSERT INTO humpyard_format VALUES (1);

-- A seat for each process. A free one has no session.
CREATE TABLE humpyard_nodes (
    slot bigint PRIMARY KEY,
    session bigint,
    expires timestamptz NOT NULL DEFAULT '-infinity',
    -- How far its sequence numbers have got.
    tick bigint NOT NULL DEFAULT 0,
    -- Names its last transaction, for when the reply to a commit is lost.
    stamp bigint NOT NULL DEFAULT 0,
    departures bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 50);
INSERT INTO humpyard_nodes (slot) SELECT generate_series(0, 1023);

CREATE TABLE humpyard_queues (
    id bigint PRIMARY KEY,
    name text NOT NULL,
    is_parked boolean NOT NULL,
    len bigint NOT NULL,
    bytes bigint NOT NULL,
    edition bigint NOT NULL
) WITH (fillfactor = 50);

-- The lanes that have entries. Reads start at `first`, and so skip the rows that await a vacuum.
CREATE TABLE humpyard_lanes (
    queue bigint,
    lane bigint,
    len bigint NOT NULL,
    first uuid NOT NULL,
    edition bigint NOT NULL,
    PRIMARY KEY (queue, lane)
) WITH (fillfactor = 70);
CREATE INDEX ON humpyard_lanes (queue, edition);

-- Rows are inserted and deleted, never updated.
CREATE TABLE humpyard_entries (
    queue bigint,
    lane bigint,
    rank uuid,
    -- A hash of the message's key.
    affinity bigint,
    -- A hash of the queue, the lane and `unique_key`.
    digest uuid,
    unique_key bytea,
    value bytea NOT NULL,
    PRIMARY KEY (queue, lane, rank)
) WITH (autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
CREATE UNIQUE INDEX ON humpyard_entries (digest) WHERE digest IS NOT NULL;
ALTER TABLE humpyard_entries ALTER value SET STORAGE EXTERNAL;

-- All that one node has leased in one lane. A claim writes this row, not each entry's.
CREATE TABLE humpyard_leases (
    queue bigint,
    lane bigint,
    slot bigint,
    ranks uuid[] NOT NULL,
    affinities bigint[] NOT NULL,
    PRIMARY KEY (queue, lane, slot)
);
ALTER TABLE humpyard_leases ALTER ranks SET STORAGE EXTERNAL, ALTER affinities SET STORAGE EXTERNAL;

CREATE TABLE humpyard_values (key bytea PRIMARY KEY, value bytea NOT NULL);
