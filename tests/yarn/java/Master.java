import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;
import org.apache.hadoop.yarn.api.ContainerManagementProtocol;
import org.apache.hadoop.yarn.api.protocolrecords.ContainerUpdateRequest;
import org.apache.hadoop.yarn.api.protocolrecords.GetContainerStatusesRequest;
import org.apache.hadoop.yarn.api.protocolrecords.GetLocalizationStatusesRequest;
import org.apache.hadoop.yarn.api.protocolrecords.IncreaseContainersResourceRequest;
import org.apache.hadoop.yarn.api.protocolrecords.ReInitializeContainerRequest;
import org.apache.hadoop.yarn.api.protocolrecords.ResourceLocalizationRequest;
import org.apache.hadoop.yarn.api.protocolrecords.SignalContainerRequest;
import org.apache.hadoop.yarn.api.protocolrecords.StartContainerRequest;
import org.apache.hadoop.yarn.api.protocolrecords.StartContainersRequest;
import org.apache.hadoop.yarn.api.protocolrecords.StopContainersRequest;
import org.apache.hadoop.yarn.api.records.ApplicationAttemptId;
import org.apache.hadoop.yarn.api.records.Container;
import org.apache.hadoop.yarn.api.records.ContainerId;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.api.records.ContainerState;
import org.apache.hadoop.yarn.api.records.ContainerStatus;
import org.apache.hadoop.yarn.api.records.ContainerUpdateType;
import org.apache.hadoop.yarn.api.records.ExecutionType;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.api.records.SerializedException;
import org.apache.hadoop.yarn.api.records.SignalContainerCommand;
import org.apache.hadoop.yarn.api.records.Token;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.client.api.impl.ContainerManagementProtocolProxy;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.exceptions.YarnException;

/**
 * An unmanaged ApplicationMaster that a test scripts. It reads one JSON call per line, and answers each with
 * {"result": ...} or {"failure": {"class", "message"}}. A CONTAINER is an item of the answer to "ask".
 *
 * <pre>
 * application, finish
 * attributes                                                   gives {HOST: {NAME: VALUE}}, for nodes in any state
 * ask           count, memory, vcores, host, opportunistic
 * run           containers: [CONTAINER], a launch context      starts all, then waits for all; gives seconds
 *
 * The rest take container: CONTAINER. See {@link Launches} for launch contexts.
 *
 * To the ResourceManager:
 * release, completed
 * change        kind: a ContainerUpdateType, memory, vcores    gets a new token for update or increase
 *
 * To the node:
 * start         a launch context, forge                        gives the services' metadata in hex
 * reinitialize  a launch context, commit
 * signal        command: a SignalContainerCommand
 * localize      resources
 * status, stop, update, increase, localizations, restart, rollback, commit
 * </pre>
 */
public final class Master {
  private static final Object NOTHING = Map.of();

  private final YarnConfiguration conf = new YarnConfiguration();
  private final Grants grants;
  private final ContainerManagementProtocolProxy nodes;

  private Master() throws IOException, YarnException, InterruptedException {
    // Without a cache the client connects again for each call.
    conf.setInt(YarnConfiguration.NM_CLIENT_MAX_NM_PROXIES, 16);
    conf.setLong(YarnConfiguration.CLIENT_NM_CONNECT_RETRY_INTERVAL_MS, 200);
    grants = new Grants(conf);
    nodes = new ContainerManagementProtocolProxy(conf);
  }

  public static void main(String[] arguments) throws IOException, YarnException, InterruptedException {
    Master master = new Master();
    Thread heart = new Thread(() -> {
      try {
        master.grants.beat();
      } catch (IOException | YarnException | InterruptedException failure) {
        failure.printStackTrace();
        System.exit(1);
      }
    });
    heart.setDaemon(true);
    heart.start();

    ObjectMapper json = new ObjectMapper();
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      Map<String, Object> reply;
      try {
        reply = Map.of("result", master.answer(json.readTree(line)));
      } catch (Throwable failure) {
        failure.printStackTrace();
        String message = String.valueOf(failure.getMessage());
        reply = Map.of("failure", Map.of("class", failure.getClass().getSimpleName(), "message", message));
      }
      System.out.println(json.writeValueAsString(reply));
    }
    System.exit(0);
  }

  private Object answer(JsonNode call) throws Throwable {
    JsonNode container = call.path("container");
    switch (call.get("call").asText()) {
      case "application":
        return grants.application.toString();
      case "finish":
        grants.finish();
        return NOTHING;
      case "attributes":
        return attributes();
      case "ask":
        ExecutionType type =
            call.path("opportunistic").asBoolean() ? ExecutionType.OPPORTUNISTIC : ExecutionType.GUARANTEED;
        return grants.ask(call.path("count").asInt(1), size(call), call.path("host").textValue(), type).stream()
            .map(Master::describe)
            .toList();
      case "run":
        return run(call);
      case "release":
        grants.release(id(container));
        return NOTHING;
      case "completed":
        return describe(grants.completed(id(container)));
      case "change":
        return describe(change(id(container), call));
      default:
        return withNode(container, node -> tell(node, id(container), call));
    }
  }

  private Object attributes() throws IOException, YarnException {
    Map<String, Map<String, String>> hosts = new HashMap<>();
    try (YarnClient client = YarnClient.createYarnClient()) {
      client.init(conf);
      client.start();
      for (var node : client.getNodeReports()) {
        Map<String, String> values = hosts.computeIfAbsent(node.getNodeId().getHost(), host -> new HashMap<>());
        for (var attribute : node.getNodeAttributes()) {
          var key = attribute.getAttributeKey();
          values.put(key.getAttributePrefix() + "/" + key.getAttributeName(), attribute.getAttributeValue());
        }
      }
    }
    return hosts;
  }

  private Container change(ContainerId id, JsonNode call) throws InterruptedException {
    ContainerUpdateType kind = ContainerUpdateType.valueOf(call.get("kind").asText());
    return switch (kind) {
      case PROMOTE_EXECUTION_TYPE -> grants.change(id, kind, null, ExecutionType.GUARANTEED);
      case DEMOTE_EXECUTION_TYPE -> grants.change(id, kind, null, ExecutionType.OPPORTUNISTIC);
      default -> grants.change(id, kind, size(call), null);
    };
  }

  private Object tell(ContainerManagementProtocol node, ContainerId id, JsonNode call) throws Throwable {
    switch (call.get("call").asText()) {
      case "start":
        return start(node, id, context(call), call.path("forge").asBoolean());
      case "status":
        return describe(status(node, id));
      case "stop":
        return check(node.stopContainers(StopContainersRequest.newInstance(List.of(id))).getFailedRequests());
      case "update":
        return check(node.updateContainer(ContainerUpdateRequest.newInstance(List.of(token(id)))).getFailedRequests());
      case "increase":
        return increase(node, id);
      case "localizations":
        return localizations(node, id);
      case "signal":
        SignalContainerCommand command = SignalContainerCommand.valueOf(call.get("command").asText());
        node.signalToContainer(SignalContainerRequest.newInstance(id, command));
        return NOTHING;
      case "localize":
        node.localize(ResourceLocalizationRequest.newInstance(id, Launches.resources(call, conf)));
        return NOTHING;
      case "reinitialize":
        boolean commit = call.path("commit").asBoolean();
        node.reInitializeContainer(ReInitializeContainerRequest.newInstance(id, context(call), commit));
        return NOTHING;
      case "restart":
        node.restartContainer(id);
        return NOTHING;
      case "rollback":
        node.rollbackLastReInitialization(id);
        return NOTHING;
      case "commit":
        node.commitLastReInitialization(id);
        return NOTHING;
      default:
        throw new IllegalArgumentException("no such call: " + call);
    }
  }

  private Object start(ContainerManagementProtocol node, ContainerId id, ContainerLaunchContext context, boolean forge)
      throws Throwable {
    Token token = token(id);
    if (forge) {
      byte[] password = bytes(token.getPassword());
      password[0] ^= 1;
      token = Token.newInstance(bytes(token.getIdentifier()), token.getKind(), password, token.getService());
    }
    var request = StartContainersRequest.newInstance(List.of(StartContainerRequest.newInstance(context, token)));
    var reply = node.startContainers(request);
    check(reply.getFailedRequests());
    Map<String, String> metadata = new HashMap<>();
    reply.getAllServicesMetaData().forEach((name, data) -> metadata.put(name, HexFormat.of().formatHex(bytes(data))));
    return metadata;
  }

  /** Times containers from the first start call until the node has reported each as complete, with status 0. */
  private double run(JsonNode call) throws Throwable {
    ContainerLaunchContext context = context(call);
    long began = System.nanoTime();
    for (JsonNode container : call.get("containers")) {
      withNode(container, node -> start(node, id(container), context, false));
    }
    for (JsonNode container : call.get("containers")) {
      ContainerStatus status = withNode(container, node -> awaitEnd(node, id(container)));
      if (status.getExitStatus() != 0) {
        throw new IllegalStateException(status.toString());
      }
    }
    return (System.nanoTime() - began) / 1e9;
  }

  /** Polls at a tenth of the time gone by, so that neither a quick node nor a slow one is burdened. */
  private ContainerStatus awaitEnd(ContainerManagementProtocol node, ContainerId id) throws Throwable {
    long began = System.nanoTime();
    try {
      ContainerStatus status = status(node, id);
      while (status.getState() != ContainerState.COMPLETE) {
        LockSupport.parkNanos(Math.max(500_000, (System.nanoTime() - began) / 10));
        status = status(node, id);
      }
      return status;
    } catch (YarnException forgotten) {
      // A node forgets a container once the master has heard of its end.
      return grants.completed(id);
    }
  }

  private static ContainerStatus status(ContainerManagementProtocol node, ContainerId id) throws Throwable {
    var reply = node.getContainerStatuses(GetContainerStatusesRequest.newInstance(List.of(id)));
    check(reply.getFailedRequests());
    return reply.getContainerStatuses().get(0);
  }

  /** The call is deprecated, but nodes still have to answer it. */
  @SuppressWarnings("deprecation")
  private Object increase(ContainerManagementProtocol node, ContainerId id) throws Throwable {
    var request = IncreaseContainersResourceRequest.newInstance(List.of(token(id)));
    return check(node.increaseContainersResource(request).getFailedRequests());
  }

  private static Object localizations(ContainerManagementProtocol node, ContainerId id) throws Throwable {
    var reply = node.getLocalizationStatuses(GetLocalizationStatusesRequest.newInstance(List.of(id)));
    check(reply.getFailedRequests());
    Map<String, Object> states = new HashMap<>();
    reply.getLocalizationStatuses().getOrDefault(id, Collections.emptyList())
        .forEach(status -> states.put(status.getResourceKey(), status.getLocalizationState()));
    return states;
  }

  private interface NodeCall<T> {
    T make(ContainerManagementProtocol node) throws Throwable;
  }

  /** Connects with this application's token for the node, whoever the container belongs to. */
  private <T> T withNode(JsonNode container, NodeCall<T> call) throws Throwable {
    var attempt = ApplicationAttemptId.newInstance(grants.application, 1);
    var proxy = nodes.getProxy(container.get("node").asText(), ContainerId.newContainerId(attempt, 0));
    try {
      return call.make(proxy.getContainerManagementProtocol());
    } finally {
      nodes.mayBeCloseProxy(proxy);
    }
  }

  private static Object check(Map<ContainerId, SerializedException> failures) throws Throwable {
    List<SerializedException> all = new ArrayList<>(failures == null ? List.of() : failures.values());
    if (!all.isEmpty()) {
      throw all.get(0).deSerialize();
    }
    return NOTHING;
  }

  private ContainerLaunchContext context(JsonNode call) throws IOException {
    return Launches.context(call, conf, grants.application.toString().replace("application", "job"));
  }

  private Token token(ContainerId id) {
    return grants.get(id).getContainerToken();
  }

  private static ContainerId id(JsonNode container) {
    return ContainerId.fromString(container.get("id").asText());
  }

  private static Resource size(JsonNode call) {
    return Resource.newInstance(call.path("memory").asInt(64), call.path("vcores").asInt(1));
  }

  private static byte[] bytes(ByteBuffer buffer) {
    byte[] bytes = new byte[buffer.remaining()];
    buffer.duplicate().get(bytes);
    return bytes;
  }

  private static Object describe(Container container) {
    return Map.of(
        "id", container.getId().toString(),
        "node", container.getNodeId().toString(),
        "http", container.getNodeHttpAddress());
  }

  private static Object describe(ContainerStatus status) {
    Map<String, Object> fields = new HashMap<>();
    fields.put("state", status.getState());
    fields.put("sub_state", status.getContainerSubState());
    fields.put("exit", status.getExitStatus());
    fields.put("diagnostics", status.getDiagnostics());
    fields.put("type", status.getExecutionType());
    fields.put("memory", status.getCapability() == null ? null : status.getCapability().getMemorySize());
    fields.put("host", status.getHost());
    return fields;
  }
}
