package shop;

import java.util.UUID;
import org.springframework.jdbc.core.simple.JdbcClient;
import org.springframework.stereotype.Service;
import org.springframework.transaction.annotation.Transactional;
import tools.jackson.databind.json.JsonMapper;

@Service
class Orders {
  private final JdbcClient jdbc;
  private final JsonMapper json;

  Orders(JdbcClient jdbc, JsonMapper json) {
    this.jdbc = jdbc;
    this.json = json;
  }

  @Transactional
  public void place(String item, int quantity) {
    var event = new OrderPlaced(1, UUID.randomUUID(), UUID.randomUUID(), item, quantity);
    jdbc.sql("INSERT INTO orders VALUES (?, ?, ?)")
        .params(event.orderId(), item, quantity)
        .update();
    jdbc.sql("""
            INSERT INTO outbox_event
                (id, aggregate_type, aggregate_id, event_type, payload, occurred_at)
            VALUES (?, 'order', ?, 'OrderPlaced', ?::jsonb, clock_timestamp())""")
        .params(event.eventId(), event.orderId(), json.writeValueAsString(event))
        .update();
    if (quantity > 100) {
      throw new IllegalArgumentException("too many"); // Neither row survives.
    }
  }
}
