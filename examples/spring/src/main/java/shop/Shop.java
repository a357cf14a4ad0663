package shop;

import org.springframework.boot.CommandLineRunner;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.annotation.Bean;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.util.backoff.FixedBackOff;

@SpringBootApplication
class Shop {
  public static void main(String[] arguments) {
    SpringApplication.run(Shop.class, arguments);
  }

  // The default gives a record up after ten tries, and commits its offset.
  @Bean
  DefaultErrorHandler retryForEver() {
    return new DefaultErrorHandler(new FixedBackOff(1000, FixedBackOff.UNLIMITED_ATTEMPTS));
  }

  // Each argument, such as kettle:2, places an order.
  @Bean
  CommandLineRunner placeOrders(Orders orders) {
    return arguments -> {
      for (String argument : arguments) {
        String[] order = argument.split(":");
        try {
          orders.place(order[0], Integer.parseInt(order[1]));
        } catch (IllegalArgumentException refusal) {
          System.out.println("Refused " + argument + ": " + refusal.getMessage());
        }
      }
    };
  }
}
