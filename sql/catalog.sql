-- The publication $1 and the tables $2, as one JSON value. It takes no lock on any table, so it
-- answers while a migration holds one. Columns that older servers lack are read through to_jsonb.
WITH wanted AS (
    SELECT w.name, w.place, c.oid
    FROM unnest($2::text[]) WITH ORDINALITY AS w (name, place)
    LEFT JOIN pg_class c ON c.oid = to_regclass(w.name) AND c.relkind IN ('r', 'p')
), pub AS (
    SELECT p.*, p.xmin::text AS version, to_jsonb(p) ->> 'pubgencols' = 's' AS generated
    FROM pg_publication p WHERE p.pubname = $1::text
)
SELECT json_build_object(
    'publication_name', $1::text,
    'publication', (
        SELECT json_build_object(
            'oid', oid::bigint, 'version', version, 'inserts', pubinsert, 'via_root', pubviaroot,
            'ours', obj_description(oid, 'pg_publication') IS NOT DISTINCT FROM $3::text)
        FROM pub),
    'missing', ARRAY(SELECT name FROM wanted WHERE oid IS NULL ORDER BY place),
    'tables', ARRAY(
        SELECT json_build_object(
            'oid', c.oid::bigint,
            'name', format('%I.%I', n.nspname, c.relname),
            'configured_as', w.name,
            'relation', json_build_object(
                'schema', n.nspname, 'name', c.relname, 'columns', attributes.columns),
            'domains', attributes.domains,
            'unpublished_columns', attributes.unpublished,
            'partitioned', c.relkind = 'p',
            'has_heirs', c.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid),
            'hidden_by_parent', CASE WHEN c.relispartition AND pub.pubviaroot THEN EXISTS (
                SELECT FROM pg_partition_ancestors(c.oid) a
                JOIN pg_get_publication_tables($1::text) t ON t.relid = a.relid
                WHERE a.relid <> c.oid) ELSE false END,
            'memberships', ARRAY(
                SELECT 'all' WHERE pub.puballtables
                UNION ALL SELECT 'table ' || r.oid WHERE r.oid IS NOT NULL
                /* schema memberships */),
            'filtered', coalesce(to_jsonb(r) ->> 'prqual' IS NOT NULL, false),
            'readable', has_table_privilege(c.oid, 'SELECT'),
            'leaves', ARRAY(
                WITH RECURSIVE tree (oid, lineage, born_attached) AS (
                    SELECT c.oid, '', true
                    UNION ALL
                    -- ATTACH rewrites the catalog row of every column but the system ones.
                    SELECT i.inhrelid, tree.lineage || '/' || i.xmin::text,
                        tree.born_attached AND EXISTS (
                            SELECT FROM pg_attribute own JOIN pg_attribute system USING (attrelid)
                            WHERE attrelid = i.inhrelid AND own.attnum > 0 AND NOT own.attisdropped
                                AND system.attnum = -1
                                AND own.xmin = system.xmin AND own.cmin = system.cmin)
                    FROM tree JOIN pg_inherits i ON i.inhparent = tree.oid
                )
                SELECT json_build_object(
                    'oid', l.oid::bigint,
                    'name', format('%s.%I', l.relnamespace::regnamespace, l.relname),
                    'logged', l.relpersistence = 'p' AND l.relkind = 'r',
                    'born_attached', tree.born_attached, 'lineage', tree.lineage,
                    'storage', l.relfilenode::bigint, 'changed_by', l.xmin::text)
                FROM tree JOIN pg_class l ON l.oid = tree.oid
                WHERE l.relkind <> 'p' ORDER BY l.oid))
        FROM (SELECT oid, min(name) AS name, min(place) AS place FROM wanted GROUP BY oid) w
        JOIN pg_class c ON c.oid = w.oid
        JOIN pg_namespace n ON n.oid = c.relnamespace
        LEFT JOIN pub ON true
        LEFT JOIN pg_publication_rel r ON r.prpubid = pub.oid AND r.prrelid = c.oid
        CROSS JOIN LATERAL (
            SELECT
                coalesce(json_agg(json_build_object('name', attname, 'type_oid', base.oid::bigint)
                    ORDER BY attnum), '[]') AS columns,
                coalesce(jsonb_object_agg(atttypid, base.oid::bigint)
                    FILTER (WHERE atttypid <> base.oid), '{}') AS domains,
                coalesce(array_agg(attname) FILTER (WHERE NOT CASE
                    WHEN to_jsonb(r) ->> 'prattrs' IS NOT NULL
                        THEN to_jsonb(r) -> 'prattrs' @> to_jsonb(attnum)
                    ELSE attgenerated = '' OR attgenerated = 's' AND pub.generated IS TRUE END),
                    '{}') AS unpublished
            FROM pg_attribute CROSS JOIN LATERAL (
                WITH RECURSIVE chain (oid, under) AS (
                    SELECT oid, typbasetype FROM pg_type WHERE oid = atttypid
                    UNION ALL
                    SELECT t.oid, t.typbasetype FROM chain JOIN pg_type t ON t.oid = chain.under
                )
                SELECT oid FROM chain WHERE under = 0
            ) base
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
        ) attributes
        ORDER BY w.place))
