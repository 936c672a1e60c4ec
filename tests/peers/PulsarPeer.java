import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.*;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.apache.pulsar.client.admin.PulsarAdmin;
import org.apache.pulsar.client.api.*;
import org.apache.pulsar.common.naming.TopicName;

/** The other end of the Pulsar tests: one JSON request a line in, one JSON reply a line out. */
public class PulsarPeer {
  static final ObjectMapper JSON = new ObjectMapper();
  static final Map<String, Consumer<byte[]>> CONSUMERS = new HashMap<>();
  static PulsarClient client;
  static PulsarAdmin admin;

  public static void main(String[] arguments) throws Exception {
    // The client logs to standard output.
    var replies = System.out;
    System.setOut(System.err);
    client = PulsarClient.builder().serviceUrl(arguments[0]).build();
    admin = PulsarAdmin.builder().serviceHttpUrl(arguments[1]).build();
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = input.readLine()) != null; ) {
      replies.write(JSON.writeValueAsBytes(answer(JSON.readTree(line))));
      replies.println();
    }
    System.exit(0);
  }

  static Object answer(JsonNode request) throws Exception {
    String topic = request.get("name").asText();
    switch (request.get("do").asText()) {
      case "create" -> create(topic, request.get("partitions").asInt());
      case "produce" -> produce(topic, request);
      case "unload" -> admin.topics().unload(topic);
      case "take" -> {
        return take(topic);
      }
      case "subscription" -> {
        return subscription(topic, request.get("subscription").asText());
      }
      default -> throw new IllegalArgumentException(request.toString());
    }
    return null;
  }

  /** With a shared subscription of its own, which is the kind that honours delays. */
  static void create(String topic, int partitions) throws Exception {
    if (partitions > 0) admin.topics().createPartitionedTopic(topic, partitions);
    else admin.topics().createNonPartitionedTopic(topic);
    CONSUMERS.put(topic, client.newConsumer().topic(topic).subscriptionName("peer")
        .subscriptionType(SubscriptionType.Shared).subscribe());
  }

  static void produce(String topic, JsonNode request) throws Exception {
    var builder = client.newProducer().topic(topic).blockIfQueueFull(true)
        .compressionType(CompressionType.valueOf(request.path("compression").asText("NONE")))
        .enableBatching(request.has("batch")).enableChunking(request.has("chunk"))
        .batchingMaxPublishDelay(1, TimeUnit.HOURS);
    if (request.has("batch")) builder.batchingMaxMessages(request.get("batch").asInt());
    if (request.has("chunk")) builder.chunkMaxMessageSize(request.get("chunk").asInt());
    try (var producer = builder.create()) {
      var sends = new ArrayList<CompletableFuture<MessageId>>();
      for (JsonNode each : request.get("messages")) {
        var message = producer.newMessage();
        message.value(each.get("value").isNull() ? null : each.get("value").asText().getBytes(StandardCharsets.UTF_8));
        if (each.hasNonNull("key")) message.key(each.get("key").asText());
        if (each.has("key_base64")) message.keyBytes(each.get("key_base64").binaryValue());
        each.path("properties").properties().forEach(p -> message.property(p.getKey(), p.getValue().asText()));
        sends.add(message.sendAsync());
      }
      producer.flush();
      sends.forEach(CompletableFuture::join);
    }
  }

  /** What has arrived since the last time. */
  static Object take(String topic) throws Exception {
    var taken = new ArrayList<Map<String, Object>>();
    var consumer = CONSUMERS.get(topic);
    for (Message<byte[]> message; (message = consumer.receive(20, TimeUnit.MILLISECONDS)) != null; ) {
      var id = (MessageIdAdv) message.getMessageId();
      var fields = new HashMap<String, Object>();
      fields.put("value", message.getValue() == null ? null : new String(message.getValue(), StandardCharsets.UTF_8));
      fields.put("key", message.getKey());
      fields.put("key_is_base64", message.hasBase64EncodedKey());
      fields.put("properties", message.getProperties());
      fields.put("partition", TopicName.get(message.getTopicName()).getPartitionIndex());
      fields.put("entry", id.getLedgerId() + ":" + id.getEntryId());
      fields.put("received", System.currentTimeMillis());
      taken.add(fields);
      consumer.acknowledge(message);
    }
    return taken;
  }

  static Object subscription(String topic, String name) throws Exception {
    var topics = admin.topics();
    boolean isPartitioned = topics.getPartitionedTopicMetadata(topic).partitions > 0;
    var stats = isPartitioned ? topics.getPartitionedStats(topic, false) : topics.getStats(topic);
    var subscription = stats.getSubscriptions().get(name);
    if (subscription == null) return null;
    return Map.of("backlog", subscription.getMsgBacklog(), "consumers", subscription.getConsumers().size(),
        "stored", stats.getBytesInCounter());
  }
}
