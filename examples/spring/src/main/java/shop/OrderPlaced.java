package shop;

import java.util.UUID;
import tools.jackson.databind.PropertyNamingStrategies.SnakeCaseStrategy;
import tools.jackson.databind.annotation.JsonNaming;

@JsonNaming(SnakeCaseStrategy.class)
record OrderPlaced(int schemaVersion, UUID eventId, UUID orderId, String item, int quantity) {}
