package shop;

import org.springframework.jdbc.core.simple.JdbcClient;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.stereotype.Service;
import org.springframework.transaction.annotation.Transactional;
import tools.jackson.databind.json.JsonMapper;

@Service
class Inventory {
  private final JdbcClient jdbc;
  private final JsonMapper json;

  Inventory(JdbcClient jdbc, JsonMapper json) {
    this.jdbc = jdbc;
    this.json = json;
  }

  @KafkaListener(topics = "${shop.topic:outbox.event.order}")
  @Transactional
  public void take(String payload) {
    var order = json.readValue(payload, OrderPlaced.class);
    int claimed = jdbc.sql("""
            INSERT INTO processed_message (consumer_name, event_id)
            VALUES ('inventory', ?) ON CONFLICT DO NOTHING""")
        .param(order.eventId())
        .update();
    if (claimed == 1) {
      jdbc.sql("""
              INSERT INTO stock VALUES (?, ?) ON CONFLICT (item)
              DO UPDATE SET quantity = stock.quantity + excluded.quantity""")
          .params(order.item(), -order.quantity())
          .update();
    }
  }
}
