-- The publication $1 and the tables $2, as one JSON value. It locks no table that has no row
-- filter, so it answers during a migration. Columns that older servers lack are read through to_jsonb.
WITH asked AS (
    -- A name; or a pattern that a table may (~), must (&~) or must not (!~) match.
    SELECT name, place, substring(name FROM '^[!&]?~') AS sign,
        '^(?:' || substring(name FROM '^[!&]?~(.*)') || ')$' AS pattern
    FROM unnest($2::text[]) WITH ORDINALITY AS a (name, place)
), matched AS (
    SELECT a.name, a.place, c.oid, c.relispartition
    FROM asked a, pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace,
        concat(n.nspname, '.', c.relname) AS whole
    WHERE EXISTS (SELECT FROM asked WHERE sign = '~') AND a.sign = '~' AND whole ~* a.pattern
        AND c.relkind IN ('r', 'p') AND c.relpersistence <> 't'
        AND n.nspname NOT IN ('pg_catalog', 'information_schema', 'walpost')
        AND NOT EXISTS (SELECT FROM asked other WHERE other.sign IN ('&~', '!~')
                        AND (whole ~* other.pattern) = (other.sign = '!~'))
), wanted AS (
    SELECT a.name, a.place, c.oid
    FROM asked a LEFT JOIN pg_class c ON c.relkind IN ('r', 'p')
        AND c.oid = CASE WHEN a.sign IS NULL THEN to_regclass(a.name) END
    WHERE a.sign IS NULL
    UNION ALL
    SELECT name, place, oid FROM matched m
    WHERE NOT (m.relispartition AND pg_partition_root(m.oid) IN (SELECT oid FROM matched))
), pub AS (
    SELECT p.*, p.xmin::text AS version, to_jsonb(p) ->> 'pubgencols' = 's' AS generated
    FROM pg_publication p WHERE p.pubname = $1::text
)
SELECT json_build_object(
    'publication_name', $1::text,
    'configured', $2::text[],
    'horizon', pg_snapshot_xmin(pg_current_snapshot())::text,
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
                'schema', n.nspname, 'name', c.relname, 'table_oid', c.oid::bigint,
                'columns', attributes.columns),
            'indexes', ARRAY(
                SELECT json_build_object('column', attname, 'partial', indpred IS NOT NULL)
                FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0]
                WHERE indrelid = c.oid AND indisvalid ORDER BY indexrelid),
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
            'filter', NULL /* row filter */,
            'readable', has_table_privilege(c.oid, 'SELECT'),
            'row_security', row_security_active(c.oid),
            'owned', pg_has_role(c.relowner, 'USAGE'),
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
                    'rows', greatest(l.reltuples, 0)::bigint,
                    'born_attached', tree.born_attached, 'lineage', tree.lineage,
                    'storage', l.relfilenode::bigint)
                FROM tree JOIN pg_class l ON l.oid = tree.oid
                WHERE l.relkind <> 'p' ORDER BY l.oid))
        FROM (SELECT oid, min(name) AS name, min(place) AS place FROM wanted GROUP BY oid) w
        JOIN pg_class c ON c.oid = w.oid
        JOIN pg_namespace n ON n.oid = c.relnamespace
        LEFT JOIN pub ON true
        LEFT JOIN pg_publication_rel r ON r.prpubid = pub.oid AND r.prrelid = c.oid
        CROSS JOIN LATERAL (
            SELECT
                coalesce(json_agg(json_build_object(
                    'name', attname, 'type_oid', atttypid::bigint, 'type_name', base.typname,
                    'is_array', base.is_array, 'modifier', base.modifier,
                    'nullable', NOT attnotnull,
                    'default', (SELECT pg_get_expr(adbin, 0) FROM pg_attrdef
                                WHERE adrelid = c.oid AND adnum = attnum AND attgenerated = ''),
                    'labels', (SELECT json_agg(enumlabel ORDER BY enumsortorder) FROM pg_enum
                               WHERE enumtypid = base.oid)) ORDER BY attnum), '[]') AS columns,
                coalesce(array_agg(attname) FILTER (WHERE NOT CASE
                    WHEN to_jsonb(r) ->> 'prattrs' IS NOT NULL
                        THEN to_jsonb(r) -> 'prattrs' @> to_jsonb(attnum)
                    ELSE attgenerated = '' OR attgenerated = 's' AND pub.generated IS TRUE END),
                    '{}') AS unpublished
            FROM pg_attribute CROSS JOIN LATERAL (
                -- Down through domains and arrays.
                WITH RECURSIVE chain (oid, is_array, modifier, depth) AS (
                    SELECT atttypid, false, atttypmod, 0
                    UNION ALL
                    SELECT CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.typelem END,
                        is_array OR t.typtype <> 'd', greatest(modifier, t.typtypmod), depth + 1
                    FROM chain JOIN pg_type t USING (oid)
                    WHERE t.typtype = 'd' OR t.typelem <> 0 AND t.typlen = -1
                )
                SELECT chain.*, typname FROM chain JOIN pg_type USING (oid) ORDER BY depth DESC LIMIT 1
            ) base
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
        ) attributes
        ORDER BY w.place, c.oid))
