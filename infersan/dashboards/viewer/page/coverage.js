// What was checked and what was not: the strip that is always in view, and its panel.

const uncheckedRules = () => Object.keys(trace.rules).filter((rule) => !trace.checks[rule]);
const stepsGone = (run) => Math.max(0, run.steps - keptSteps(run));

/** By the exit code that `infersan report` has for these runs. */
const verdictStyle = () => ["good", "bad"][trace.exit_code] ?? "warn";

function showCoverage() {
  const [text] = trace.verdict.split(/[.:]/);
  fill($("verdict"), text).className = verdictStyle();
  document.title = `infersan: ${text}`;
  const rules = Object.keys(trace.rules).length;
  const live = trace.runs.filter((run) => run.live).length;
  const some = (style, n, text) => n > 0 && el(`span.${style}`, text(n));
  fill(
    $("strip"),
    el("b", "Coverage"),
    el("span", counted(trace.runs.length, "run"), live > 0 && ` (${live} live)`),
    el("span", counted(trace.steps, "step")),
    el(
      "span",
      `${counted(sum(Object.values(trace.checks)), "check")} by ${rules - uncheckedRules().length} of ${rules} rules`,
    ),
    some("warn", uncheckedRules().length, (n) => `${counted(n, "rule")} made no check`),
    some("warn", trace.not_covered.length, (n) => counted(n, "gap")),
    some("warn", sum(trace.runs.map(stepsGone)), (n) => `${counted(n, "step")} not on this page`),
    some("bad", sum(Object.values(trace.lost)), (n) => `${number(n)} lost for lack of room`),
    some("bad", trace.internal_errors, (n) => counted(n, "internal error")),
    some("bad", trace.problems.length, (n) => `damaged files: ${counted(n, "problem")}`),
  );
}

function heldText(run) {
  const held = run.engines
    .filter(({ steps }) => steps.step.length)
    .map(({ steps }) => span(steps.step[0], steps.step.at(-1)));
  const gone =
    stepsGone(run) > 0 &&
    el("div.warn", `${counted(stepsGone(run), "step")} left out: older than the ring (infersan export has those that are archived), or not yet written`);
  const cut = run.groups
    .filter(({ calls }) => calls.sequence[0] > 1)
    .map(({ name, calls }) => `${name} from call ${calls.sequence[0]}`);
  return [
    held.length ? `steps ${held.join(", ")}` : "no steps",
    cut.length > 0 && `; ${unique(cut).join(", ")}`,
    gone,
  ];
}

function runTable(runs, page) {
  return table(
    ["Run", "Started", "Processes", "Violations", "This page holds"],
    runs,
    (run) => [
      [link(["run", run.id], runName(run)), run.live && el("b.good", " live")],
      run.started,
      `${run.processes.length} on ${unique(run.processes.map((each) => each.host ?? "an unknown host")).join(", ")}`,
      el(run.violations ? "b.bad" : "span", number(run.violations)),
      heldText(run),
    ],
    page,
  );
}

function runPanel(id) {
  const run = runOf(id);
  if (!run) return null;
  const processes = table(["Role", "Host", "Pid", "Engine", "Mode", "File"], run.processes, (each) => [
    each.role,
    each.host,
    each.pid,
    joined([each.engine, each.engine_version], " "),
    each.mode,
    [each.file.split("/").at(-1), each.live && el("b.good", " live"),
      each.earlier_files && el("div.dim", `and ${counted(each.earlier_files.length, "file")} of earlier checkers`)],
  ]);
  const found = listed("Violations", run.found, violationTable);
  return {
    body: [el("h1", `Run ${runName(run)}`), runTable([run]), found, section("Processes", processes)],
    run,
  };
}

function coveragePanel() {
  const tally = (counts) => Object.entries(counts).map(([name, n]) => `${name}: ${number(n)}`);
  const rules = unique([
    ...Object.keys(trace.checks).filter((rule) => trace.checks[rule]),
    ...uncheckedRules(),
  ]);
  const checks = table(["Rule", "Checks", "Holds when"], rules, (rule) => [
    rule,
    trace.checks[rule] ? number(trace.checks[rule]) : el("b.warn", "none"),
    el("span.dim", trace.rules[rule]),
  ]);
  const caveats = [
    listed("Damaged or unreadable", trace.problems),
    listed(
      "Internal errors: each switched a part of infersan off",
      unique(trace.errors.map((each) => `${each.where}: ${each.error}`)),
    ),
    listed("Lost for lack of room", tally(trace.lost)),
    listed(
      "Not covered",
      trace.not_covered.map((gap) => [el("b", gap.invariant), `: ${gap.reason}`, gap.missed && gap.invariant !== "checker" && el("b.bad", " (should have run)")]),
    ),
    listed("Paths run live", tally(trace.paths)),
    listed("Forward passes that were not live", tally(trace.not_live)),
    listed(
      "Fixes",
      trace.fixes.map(
        (fix) => `${fix.name}: ${fix.applied ? "applied" : "not applied"}${fix.reason && ` (${fix.reason})`}`,
      ),
    ),
  ];
  return {
    body: [
      el("p.dim", `Coverage · written by infersan ${trace.version}`),
      el(`h1.${verdictStyle()}`, trace.verdict),
      trace.runs.length > 0 && [runTable(trace.runs, 8), halves(caveats, section("Checks by rule", checks))],
    ],
  };
}

function homePanel() {
  const [first] = trace.violations;
  return first ? violationPanel(first.owner.id, first.id) : coveragePanel();
}
