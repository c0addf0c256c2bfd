import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtEpDevice;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtHardwareDevice.OrtHardwareDeviceType;
import ai.onnxruntime.OrtSession;
import android.content.Context;
import android.content.pm.PackageManager.NameNotFoundException;
import android.os.Build;
import android.system.ErrnoException;
import android.system.Os;
import android.util.Log;
import java.io.File;
import java.io.IOException;
import java.io.InputStream;
import java.io.RandomAccessFile;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.Iterator;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import org.json.JSONArray;
import org.json.JSONException;
import org.json.JSONObject;

/**
 * Runs an artifact from onnx-inlay on the NPU, or else its fallback on the CPU.
 *
 * <p>The assets hold {@code NAME/npu/model.onnx} and {@code NAME/cpu/model.onnx}, each with its side
 * files and variants. docs/android.md says how to make them. Opening copies files, so keep it off
 * the main thread.
 */
public final class InlayModel implements AutoCloseable {
  private static final String TAG = "InlayModel";
  private static final String PROVIDER = "QNNExecutionProvider";
  private static final String PLUGIN = "libonnxruntime_providers_qnn.so";
  private static final String MODEL = "model.onnx";
  private static final String MANIFEST_KEY = "onnx_inlay.artifact";
  private static final int METADATA_FIELD = 14; // ModelProto.metadata_props
  private static boolean isRegistered;

  private final OrtEnvironment environment = OrtEnvironment.getEnvironment();
  private final Context context;
  private final String name;
  private final JSONObject manifest;
  private final Map<File, OrtSession> sessions = new HashMap<>();
  private File folder;
  private boolean isOnNpu;

  public InlayModel(Context context, String name) throws IOException, JSONException {
    this.context = context.getApplicationContext();
    this.name = name;
    folder = copied("npu");
    manifest = readManifest(new File(folder, MODEL));
    isOnNpu = isForThisChip();
    if (!isOnNpu) {
      folder = copied("cpu");
    }
  }

  /** It turns false if the NPU refuses the artifact at the first run. */
  public synchronized boolean isOnNpu() {
    return isOnNpu;
  }

  /** The types, shapes, scales and zero points of the variant that takes these shapes. */
  public JSONObject interfaceFor(Map<String, long[]> shapes) throws JSONException {
    return variantFor(shapes).getJSONObject("interface");
  }

  /** Runs the smallest variant that takes the inputs. The caller closes the result. */
  public synchronized OrtSession.Result run(Map<String, OnnxTensor> inputs)
      throws IOException, JSONException, OrtException {
    Map<String, long[]> shapes = new HashMap<>();
    inputs.forEach((input, tensor) -> shapes.put(input, tensor.getInfo().getShape()));
    return sessionFor(variantFor(shapes).optString("file", MODEL)).run(inputs);
  }

  @Override
  public synchronized void close() throws OrtException {
    for (OrtSession session : sessions.values()) {
      session.close();
    }
    sessions.clear();
  }

  private OrtSession sessionFor(String variant) throws IOException, JSONException, OrtException {
    if (isOnNpu) {
      try {
        return open(new File(folder, variant));
      } catch (OrtException | ErrnoException | IllegalStateException error) {
        Log.w(TAG, "The NPU refused " + name + ", so the CPU runs it", error);
        folder = copied("cpu");
        isOnNpu = false;
      }
    }
    File own = new File(folder, variant);
    File file = own.exists() ? own : new File(folder, MODEL); // a source takes every size
    if (!sessions.containsKey(file)) {
      sessions.put(file, environment.createSession(file.getPath()));
    }
    return sessions.get(file);
  }

  private OrtSession open(File file) throws ErrnoException, JSONException, OrtException {
    if (!sessions.containsKey(file)) {
      try (OrtSession.SessionOptions options = new OrtSession.SessionOptions()) {
        if (manifest.getBoolean("shared")) {
          options.addConfigEntry("ep.share_ep_contexts", "1");
        }
        options.addExecutionProvider(npuDevices(), providerOptions());
        sessions.put(file, environment.createSession(file.getPath(), options));
      }
    }
    return sessions.get(file);
  }

  private List<OrtEpDevice> npuDevices() throws ErrnoException, OrtException {
    synchronized (InlayModel.class) {
      if (!isRegistered) {
        // The NPU loads its own half of the runtime, libQnnHtpV*Skel.so, from this folder.
        Os.setenv("ADSP_LIBRARY_PATH", context.getApplicationInfo().nativeLibraryDir, true);
        environment.registerExecutionProviderLibrary(PROVIDER, PLUGIN);
        isRegistered = true;
      }
    }
    List<OrtEpDevice> devices = new ArrayList<>();
    for (OrtEpDevice device : environment.getEpDevices()) {
      boolean isNpu = device.getDevice().getType() == OrtHardwareDeviceType.NPU;
      if (isNpu && device.getEpName().equals(PROVIDER)) {
        devices.add(device);
      }
    }
    if (devices.isEmpty()) {
      throw new IllegalStateException("the plugin finds no NPU");
    }
    return devices;
  }

  private Map<String, String> providerOptions() throws JSONException {
    Map<String, String> options = new HashMap<>();
    options.put("htp_performance_mode", "burst");
    JSONObject compiled = manifest.getJSONObject("target").getJSONObject("load_options");
    for (String key : keys(compiled)) {
      options.put(key, compiled.getString(key));
    }
    options.remove("soc_model"); // which is for the emulator
    return options;
  }

  /** A binary for another chip may load, and give wrong answers. */
  private boolean isForThisChip() throws JSONException {
    if (Build.VERSION.SDK_INT < Build.VERSION_CODES.S || manifest.getInt("contexts") == 0) {
      return false;
    }
    String chip = Build.SOC_MODEL.toUpperCase(Locale.ROOT);
    String plain = chip.replaceFirst("(?<=\\d{4})(P|L[AE])?(-.*)?$", ""); // SM8750P, SM8750-AB
    JSONObject names = manifest.getJSONObject("target").getJSONObject("part_names");
    return names.has(chip) || names.has(plain);
  }

  private JSONObject variantFor(Map<String, long[]> shapes) throws JSONException {
    JSONArray variants = manifest.getJSONArray("variants");
    if (variants.length() == 0) {
      return manifest;
    }
    JSONObject best = null;
    for (int i = 0; i < variants.length(); i++) {
      JSONObject variant = variants.getJSONObject(i);
      if (takes(variant, shapes) && (best == null || room(variant) < room(best))) {
        best = variant;
      }
    }
    if (best == null) {
      throw new IllegalArgumentException("no variant of " + name + " takes these shapes");
    }
    return best;
  }

  private static boolean takes(JSONObject variant, Map<String, long[]> shapes)
      throws JSONException {
    JSONObject bounds = variant.getJSONObject("bounds");
    JSONArray inputs = variant.getJSONObject("interface").getJSONArray("inputs");
    for (int i = 0; i < inputs.length(); i++) {
      long[] given = shapes.get(inputs.getJSONObject(i).getString("name"));
      JSONArray wanted = inputs.getJSONObject(i).optJSONArray("shape");
      if (given == null || wanted == null) {
        continue;
      }
      if (given.length != wanted.length()) {
        return false;
      }
      for (int axis = 0; axis < given.length; axis++) {
        Object size = wanted.get(axis); // a number, a free dimension's name, or null
        boolean fits =
            size instanceof Number
                ? given[axis] == ((Number) size).longValue()
                : given[axis] <= bounds.optLong(size.toString(), Long.MAX_VALUE);
        if (!fits) {
          return false;
        }
      }
    }
    return true;
  }

  /** A variant takes as long as its bounds do, however short the input is. */
  private static long room(JSONObject variant) throws JSONException {
    JSONObject bounds = variant.getJSONObject("bounds");
    long total = 0;
    for (String dimension : keys(bounds)) {
      total += bounds.getLong(dimension);
    }
    return total;
  }

  private static List<String> keys(JSONObject object) {
    List<String> keys = new ArrayList<>();
    for (Iterator<?> each = object.keys(); each.hasNext(); ) {
      keys.add((String) each.next());
    }
    return keys;
  }

  /** Side files must be regular files. They are copied once for each install of the app. */
  private File copied(String side) throws IOException {
    String assets = name + "/" + side;
    File target = new File(context.getNoBackupFilesDir(), "inlay/" + assets);
    synchronized (InlayModel.class) {
      File complete = new File(target, ".copied-" + installTime());
      if (complete.exists()) {
        return target;
      }
      Files.createDirectories(target.toPath());
      for (File old : target.listFiles()) {
        Files.delete(old.toPath());
      }
      for (String file : context.getAssets().list(assets)) {
        try (InputStream in = context.getAssets().open(assets + "/" + file)) {
          Files.copy(in, new File(target, file).toPath());
        }
      }
      Files.createFile(complete.toPath());
    }
    return target;
  }

  private long installTime() throws IOException {
    try {
      return context.getPackageManager().getPackageInfo(context.getPackageName(), 0).lastUpdateTime;
    } catch (NameNotFoundException error) {
      throw new IOException(error);
    }
  }

  /** Steps over the model's protobuf fields, so that no session is needed to read its metadata. */
  private static JSONObject readManifest(File model) throws IOException, JSONException {
    try (RandomAccessFile in = new RandomAccessFile(model, "r")) {
      while (in.getFilePointer() < in.length()) {
        long tag = readVarint(in);
        long number = readVarint(in); // each field of a model is a number, or starts with a length
        long end = in.getFilePointer() + ((tag & 7) == 2 ? number : 0);
        if (tag >> 3 == METADATA_FIELD && readText(in).equals(MANIFEST_KEY)) {
          return new JSONObject(readText(in));
        }
        in.seek(end);
      }
    }
    throw new IOException(model + " is not an artifact of onnx-inlay");
  }

  private static String readText(RandomAccessFile in) throws IOException {
    readVarint(in); // its tag
    byte[] bytes = new byte[Math.toIntExact(readVarint(in))];
    in.readFully(bytes);
    return new String(bytes, StandardCharsets.UTF_8);
  }

  private static long readVarint(RandomAccessFile in) throws IOException {
    long value = 0;
    for (int shift = 0; ; shift += 7) {
      int next = in.readUnsignedByte();
      value |= (long) (next & 0x7f) << shift;
      if (next < 0x80) {
        return value;
      }
    }
  }
}
