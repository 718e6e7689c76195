import java.io.IOException;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Supplier;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.protocolrecords.AllocateResponse;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.api.records.ApplicationSubmissionContext;
import org.apache.hadoop.yarn.api.records.Container;
import org.apache.hadoop.yarn.api.records.ContainerId;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.api.records.ContainerStatus;
import org.apache.hadoop.yarn.api.records.ContainerUpdateType;
import org.apache.hadoop.yarn.api.records.ExecutionType;
import org.apache.hadoop.yarn.api.records.ExecutionTypeRequest;
import org.apache.hadoop.yarn.api.records.FinalApplicationStatus;
import org.apache.hadoop.yarn.api.records.Priority;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.api.records.UpdateContainerRequest;
import org.apache.hadoop.yarn.api.records.YarnApplicationAttemptState;
import org.apache.hadoop.yarn.client.api.AMRMClient;
import org.apache.hadoop.yarn.client.api.AMRMClient.ContainerRequest;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.exceptions.YarnException;
import org.apache.hadoop.yarn.util.Records;

/** The master's dealings with the ResourceManager. */
final class Grants {
  private static final long PATIENCE_MS = 300_000;
  private static final long HEARTBEAT_MS = 200;

  final ApplicationId application;
  private final AMRMClient<ContainerRequest> scheduler = AMRMClient.createAMRMClient();
  private final Map<ContainerId, Container> granted = new HashMap<>();
  private final Map<ContainerId, ContainerStatus> completed = new HashMap<>();
  private final List<Container> arrived = new ArrayList<>();
  private ContainerRequest asking;
  private int wanted;
  private long asks;
  private boolean finished;

  /** Submits an application whose master is this process. */
  Grants(YarnConfiguration conf) throws IOException, YarnException, InterruptedException {
    try (YarnClient client = YarnClient.createYarnClient()) {
      client.init(conf);
      client.start();
      ApplicationSubmissionContext context = client.createApplication().getApplicationSubmissionContext();
      context.setUnmanagedAM(true);
      context.setAMContainerSpec(Records.newRecord(ContainerLaunchContext.class));
      application = client.submitApplication(context);
      while (client.getApplicationAttempts(application).stream()
          .noneMatch(attempt -> attempt.getYarnApplicationAttemptState() == YarnApplicationAttemptState.LAUNCHED)) {
        Thread.sleep(HEARTBEAT_MS);
      }
      UserGroupInformation.getCurrentUser().addToken(client.getAMRMToken(application));
    }
    scheduler.init(conf);
    scheduler.start();
    scheduler.registerApplicationMaster("", -1, "");
  }

  /** Sends heartbeats until the application finishes. */
  synchronized void beat() throws IOException, YarnException, InterruptedException {
    while (!finished) {
      AllocateResponse reply = scheduler.allocate(0);
      for (Container container : reply.getAllocatedContainers()) {
        // Counts that are sent again race with grants, so there can be a surplus.
        if (container.getAllocationRequestId() == asks && arrived.size() < wanted) {
          scheduler.removeContainerRequest(asking);
          granted.put(container.getId(), container);
          arrived.add(container);
        } else {
          scheduler.releaseAssignedContainer(container.getId());
        }
      }
      reply.getUpdatedContainers().forEach(update -> granted.put(update.getContainer().getId(), update.getContainer()));
      reply.getCompletedContainersStatuses().forEach(status -> completed.put(status.getContainerId(), status));
      notifyAll();
      wait(HEARTBEAT_MS);
    }
  }

  /** Asks for containers, on one host unless that is null, and waits for them all. */
  synchronized List<Container> ask(int count, Resource size, String host, ExecutionType type)
      throws InterruptedException {
    asking = ContainerRequest.newBuilder()
        .capability(size)
        .priority(Priority.newInstance(1))
        .allocationRequestId(++asks)
        .nodes(host == null ? null : new String[] {host})
        .relaxLocality(host == null)
        .executionTypeRequest(ExecutionTypeRequest.newInstance(type, true))
        .build();
    arrived.clear();
    wanted = count;
    for (int i = 0; i < count; i++) {
      scheduler.addContainerRequest(asking);
    }
    return await(count + " grants", () -> arrived.size() == count ? List.copyOf(arrived) : null);
  }

  /** Has the ResourceManager change a grant's size or type, and waits for the new token. */
  synchronized Container change(ContainerId id, ContainerUpdateType kind, Resource size, ExecutionType type)
      throws InterruptedException {
    Container old = get(id);
    scheduler.requestContainerUpdate(old, UpdateContainerRequest.newInstance(old.getVersion(), id, kind, size, type));
    return await("a change of " + id, () -> get(id).getVersion() > old.getVersion() ? get(id) : null);
  }

  synchronized Container get(ContainerId id) {
    return granted.get(id);
  }

  synchronized void release(ContainerId id) {
    scheduler.releaseAssignedContainer(id);
  }

  synchronized ContainerStatus completed(ContainerId id) throws InterruptedException {
    return await("the end of " + id, () -> completed.get(id));
  }

  synchronized void finish() throws IOException, YarnException {
    finished = true;
    scheduler.unregisterApplicationMaster(FinalApplicationStatus.SUCCEEDED, "", "");
  }

  private <T> T await(String what, Supplier<T> probe) throws InterruptedException {
    long deadline = System.currentTimeMillis() + PATIENCE_MS;
    while (probe.get() == null) {
      if (System.currentTimeMillis() > deadline) {
        throw new IllegalStateException("waited too long for " + what);
      }
      wait(HEARTBEAT_MS);
    }
    return probe.get();
  }
}
