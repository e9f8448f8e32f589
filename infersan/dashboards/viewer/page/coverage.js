// What was checked and what was not: the strip that is always in view, and its panel.

// A `scope` is the report's summary: `trace` for all runs, and `run.coverage` for one.
const uncheckedRules = (scope) => Object.keys(trace.rules).filter((rule) => !scope.checks[rule]);
const absentFrom = (runs) => runs.flatMap((run) => run.absent.map((text) => `In run ${run.id}, ${text}`));

function checksText(scope) {
  const rules = Object.keys(trace.rules).length;
  return `${counted(sum(Object.values(scope.checks)), "check")} by ${rules - uncheckedRules(scope).length} of ${rules} rules`;
}

const stepsGone = (run) => Math.max(0, run.steps - keptSteps(run));

/** By the exit code that `infersan report` has for these runs. */
const verdictStyle = () => ["good", "bad"][trace.exit_code] ?? "warn";

function showCoverage() {
  const { incidents, violations, violations_seen: seen } = trace;
  const isGrouped = incidents.length < violations.length && violations.length === seen;
  const text = trace.verdict.split(/[.:]/)[0] + (isGrouped ? ` in ${counted(incidents.length, "incident")}` : "");
  fill($("verdict"), text).className = verdictStyle();
  document.title = `infersan: ${text}`;
  const { total, lost } = trace.affected;
  fill(
    $("pages"),
    total + lost > 0 &&
      link(["affected"], counted(total, "affected response"), lost > 0 && el("b.bad", `, and ${number(lost)} or more lost`)),
    trace.runs.some(wasAudited) && link(["audits"], "Audits"),
  );
  const live = trace.runs.filter((run) => run.live).length;
  const some = (style, n, text) => n > 0 && el(`span.${style}`, text(n));
  fill(
    $("strip"),
    el("b", "Coverage"),
    el("span", counted(trace.runs.length, "run"), live > 0 && ` (${live} live)`),
    el("span", counted(trace.steps, "step")),
    el("span", checksText(trace)),
    unique(trace.runs.flatMap((run) => run.absent)).slice(0, 3).map((text) => el("span.bad", text)),
    some("warn", uncheckedRules(trace).length, (n) => `${counted(n, "rule")} made no check`),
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
    .map(({ title, calls }) => `${title} from call ${calls.sequence[0]}`);
  return [
    held.length ? `steps ${held.join(", ")}` : "no steps",
    cut.length > 0 && `; ${unique(cut).join(", ")}`,
    gone,
  ];
}

function runTable(runs, page) {
  return table(
    ["Run", "Started", "Processes", "Violations", "Coverage", "This page holds"],
    runs,
    (run) => [
      [link(["run", run.id], runName(run)), run.live && el("b.good", " live")],
      run.started && moment(Date.parse(run.started) * 1000).replace(".000", ""),
      `${run.processes.length} on ${unique(run.processes.map((each) => each.host ?? "an unknown host")).join(", ")}`,
      el(run.violations ? "b.bad" : "span", number(run.violations)),
      [checksText(run.coverage), run.absent.map((text) => el("div.bad", text))],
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
    body: [el("h1", `Run ${runName(run)}`), runTable([run]), wasAudited(run) && el("p", link(["audits", run.id], "Its audits")), found, coverageOf(run.coverage, [run]), section("Processes", processes)],
    run,
  };
}

function coverageOf(scope, runs) {
  const tally = (counts) => Object.entries(counts).map(([name, n]) => `${name}: ${number(n)}`);
  const rules = unique([
    ...Object.keys(scope.checks).filter((rule) => scope.checks[rule]),
    ...uncheckedRules(scope),
  ]);
  const checks = table(["Rule", "Checks", "Holds when"], rules, (rule) => [
    rule,
    scope.checks[rule] ? number(scope.checks[rule]) : el("b.warn", "none"),
    el("span.dim", trace.rules[rule]),
  ]);
  const caveats = [
    listed("Files that were not given: what they found is not on this page", absentFrom(runs)),
    listed("Damaged or unreadable", scope.problems),
    listed(
      "Internal errors: each switched a part of infersan off",
      unique(scope.errors.map((each) => `${each.where}: ${each.error}`)),
    ),
    listed("Lost for lack of room", tally(scope.lost)),
    listed(
      "Not covered",
      scope.not_covered.map((gap) => [el("b", gap.invariant), `: ${gap.reason}`, gap.missed && gap.invariant !== "checker" && el("b.bad", " (should have run)")]),
    ),
    listed("Paths run live", tally(scope.paths)),
    listed("Forward passes that were not live", tally(scope.not_live)),
    listed(
      "Fixes",
      scope.fixes.map(
        (fix) => `${fix.name}: ${fix.applied ? "applied" : "not applied"}${fix.reason && ` (${fix.reason})`}`,
      ),
    ),
  ];
  return halves(caveats, section("Checks by rule", checks));
}

function coveragePanel() {
  return {
    body: [
      el("p.dim", `Coverage · written by infersan ${trace.version}`),
      el(`h1.${verdictStyle()}`, trace.verdict),
      trace.runs.length > 0 && [runTable(trace.runs, 8), coverageOf(trace, trace.runs)],
    ],
  };
}

function homePanel() {
  const [first] = trace.violations;
  return first ? violationPanel(first.owner.id, first.id) : coveragePanel();
}
