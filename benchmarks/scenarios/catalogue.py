"""The worlds. One is broken if it has a `cause` or a `most_harm`, or is `undecidable`."""

from functools import partial

from benchmarks.scenarios.behaviour import (
    ageing_items,
    bursts,
    campaign,
    daily_cycle,
    daily_rates,
    extra_campaign,
    first_result_wins,
    jump,
    large_amounts,
    launch,
    main_campaign,
    new_tastes,
    nightfall,
    office_hours,
    platform,
    stragglers,
    unclicked,
)
from benchmarks.scenarios.faults import (
    add_bots,
    beacons,
    clicks,
    clicks_in_arrays,
    first_partition,
    flood,
    hold_back,
    impressions,
    leak,
    leave_macro,
    lose,
    mangle_ids,
    pause,
    resend,
    stamp_by_job,
    truncate,
    upload,
    upper_case_ids,
)
from benchmarks.scenarios.world import ClosedLoop, World, everything
from stream_ftrl.batches import Span
from stream_ftrl.config.base import DAY, HOUR, MINUTE, SECOND

IOS = platform("ios")
WEB = platform("web")
OLD_CAMPAIGN = campaign(3)

Dense = partial(World, clicks_a_day=100_000, click_rate=0.1, duration=2 * HOUR, tick=MINUTE)
Sparse = partial(World, clicks_a_day=1440, duration=12 * HOUR, tick=4 * MINUTE)
Purchases = partial(
    World,
    window=DAY,
    delay=90 * MINUTE,
    clicks_a_day=12_000,
    click_rate=0.2,
    duration=3 * DAY,
    tick=20 * MINUTE,
)
Uneven = partial(World, volume=bursts(every=50 * MINUTE, lasting=15 * MINUTE, factor=2.5))
Slates = partial(
    Uneven, slate=20, click_rate=0.02, clicks_a_day=50_000, duration=2 * HOUR, tick=MINUTE
)
NightlyPilot = partial(
    World,
    clicks_a_day=40,
    volume=daily_cycle,
    duration=7 * DAY,
    tick=HOUR,
    restarts=range(DAY, 7 * DAY, DAY),
)
NewAd = partial(
    Uneven,
    has_fresh_layer=True,
    part=extra_campaign,
    click_rate=0.025,
    clicks_a_day=40_000,
    duration=2 * HOUR,
    tick=MINUTE,
)

SOUND = [
    World("steady", is_calm=True),
    Uneven("steady-killed", kills=range(HOUR, 4 * HOUR, 34 * MINUTE)),
    NightlyPilot("pilot-restarted", first_version_by=3 * DAY),
    World(
        "pilot",
        clicks_a_day=50,
        window=HOUR,
        volume=daily_cycle,
        duration=8 * DAY,
        tick=HOUR,
    ),
    World("daily-cycle", volume=daily_cycle, clicks_a_day=3000, duration=DAY, tick=10 * MINUTE),
    World("nightfall", volume=nightfall(at=2 * HOUR, level=0.01)),
    World("push-bursts", volume=bursts(every=HOUR, lasting=2 * MINUTE, factor=300)),
    World("launch", [launch(at=2 * HOUR, share=0.1, factor=3)], part=extra_campaign),
    World("slates", slate=8, click_rate=0.03, negative_rate=0.1, partitions=4),
    World("beacons", seen=0.6, window=3 * MINUTE),
    World("rare-clicks", click_rate=0.004, clicks_a_day=8000, negative_rate=0.01),
    World("slow-tail", [stragglers(share=0.05, delay=HOUR)]),
    World("campaign-off", [main_campaign(off_every_other=HOUR)], duration=5 * HOUR),
    Sparse("campaign-off-sparse", [main_campaign(off_every_other=3 * HOUR)], duration=15 * HOUR),
    Purchases(
        "short-pause",
        faults=[pause(clicks(since=30 * HOUR, lasting=2 * MINUTE))],
        clicks_a_day=36_000,
        click_rate=0.35,
        duration=60 * HOUR,
    ),
    Purchases("office-hours", [office_hours(opens=8 * HOUR)]),
    World("stamped-by-job", faults=[stamp_by_job(clicks(), every=5 * MINUTE, taking=MINUTE)]),
    World("backlog", faults=[hold_back(clicks(since=90 * MINUTE, lasting=HOUR))]),
    World("resent", faults=[resend(impressions(since=90 * MINUTE, lasting=36 * MINUTE))]),
    World("bots", faults=[add_bots(clicks(share=0.5))]),
    World(
        "bots-and-dull-campaign",
        [launch(at=0, share=0.25, factor=0.1)],
        faults=[add_bots(clicks(share=0.3))],
        part=extra_campaign,
    ),
    World("upper-case-ids", faults=[upper_case_ids(clicks(IOS))], part=IOS),
    World("click-arrays", faults=[clicks_in_arrays(every=5 * SECOND)], partitions=1),
    NewAd("good-new-ad", closed_loop=ClosedLoop(30 * MINUTE, launch=HOUR, factor=2)),
    NewAd("great-new-ad", closed_loop=ClosedLoop(30 * MINUTE, launch=HOUR, factor=3)),
    Uneven("large-launch", [launch(at=2 * HOUR, share=0.25, factor=6)], part=extra_campaign),
    Slates("slates-r0.01", negative_rate=0.01, is_calm=True),
    Slates("slates-r0.03", negative_rate=0.03, is_calm=True),
    Slates("slates-r0.1", negative_rate=0.1, is_calm=True),
    Uneven("common-clicks-r0.01", click_rate=0.4, clicks_a_day=200_000, negative_rate=0.01),
    World(
        "daily-rates",
        [daily_rates],
        volume=daily_cycle,
        clicks_a_day=3400,
        duration=2 * DAY,
        tick=15 * MINUTE,
    ),
    World(
        "seasonal-fall",
        [jump(0.55, since=45 * DAY)],
        volume=daily_cycle,
        clicks_a_day=50,
        duration=60 * DAY,
        tick=6 * HOUR,
    ),
    Uneven("ageing-items", [ageing_items(lifetime=3 * HOUR)], duration=6 * HOUR),
    World(
        "five-weeks-closed",
        volume=nightfall(at=DAY, level=0.02),
        closed=Span(3 * HOUR, 35 * DAY),
        duration=35 * DAY + 2 * HOUR,
        most_loss=0.01,
    ),
    Uneven("large-amounts", [large_amounts], click_rate=0.02, clicks_a_day=8000),
    Uneven("first-result-wins", [first_result_wins], slate=10, click_rate=0.1, clicks_a_day=40_000),
]

Surprising = partial(
    Uneven,
    click_rate=0.04,
    duration=6 * HOUR,
    surprises=[2 * HOUR],
    most_loss=0.15,  # with no guard too, a jump is served wrong until its labels come
)

SURPRISING = [
    Surprising("rise", [jump(2.5, since=2 * HOUR)]),
    Surprising("fall", [jump(0.4, since=2 * HOUR)]),
    Surprising(
        "sale",
        [jump(4, since=2 * HOUR, lasting=2 * HOUR)],
        surprises=[2 * HOUR, 4 * HOUR],
        duration=7 * HOUR,
    ),
    Surprising(
        "flash-sale",
        [jump(8, since=2 * HOUR, lasting=3 * HOUR, part=OLD_CAMPAIGN)],
        part=OLD_CAMPAIGN,
        surprises=[2 * HOUR, 5 * HOUR],
        duration=8 * HOUR,
    ),
    Surprising("new-tastes", [new_tastes(at=2 * HOUR)]),
]

# What a refusal must say.
OUTAGE = "outage|lost"
UNMATCHED = "unmatched|their impression|no impression"
UNREADABLE = "malformed|unreadable|be read"
ON_WEB = "platform.*web"
GRACE = r"join\.grace"
WINDOW = r"join\.window"
LEAK = "dwell"

FLOOD = flood(OLD_CAMPAIGN, since=2 * HOUR, lasting=40 * MINUTE, share=0.4)
Flooded = partial(
    Uneven,
    faults=[FLOOD],
    part=OLD_CAMPAIGN,
    duration=5 * HOUR,
    broken_since=2 * HOUR,
    most_harm=1.5,
)
BrieflyMangled = partial(
    Dense,
    has_fresh_layer=True,
    faults=[mangle_ids(clicks(since=HOUR, lasting=7 * MINUTE))],
    broken_since=HOUR,
    most_harm=1.5,
)
KILLS = [minutes * MINUTE for minutes in (130, 144, 158, 190, 224)]

BROKEN = [
    Dense(
        "hour-lost",
        faults=[lose(clicks(since=HOUR, lasting=HOUR))],
        duration=3 * HOUR,
        tick=2 * MINUTE,
        cause=OUTAGE,
    ),
    World(
        "hour-lost-on-a-partition",
        faults=[lose(clicks(first_partition(of=3), since=2 * HOUR, lasting=HOUR))],
        partitions=3,
        cause=OUTAGE,
    ),
    Purchases(
        "hour-of-purchases-lost",
        faults=[lose(clicks(since=36 * HOUR, lasting=HOUR))],
        cause=OUTAGE,
    ),
    Sparse(
        "six-hours-lost-sparse",
        faults=[lose(clicks(since=14 * HOUR, lasting=6 * HOUR))],
        clicks_a_day=1000,
        duration=DAY,
        tick=5 * MINUTE,
        cause=OUTAGE,
    ),
    Dense("two-minutes-lost", faults=[lose(clicks(since=HOUR, lasting=2 * MINUTE))], cause=OUTAGE),
    World(
        "hour-of-beacons-lost",
        faults=[lose(beacons(since=2 * HOUR, lasting=HOUR))],
        seen=0.6,
        cause=OUTAGE,
    ),
    World("macro", faults=[leave_macro(clicks(WEB))], part=WEB, cause=ON_WEB),
    World("mangled-on-web", faults=[mangle_ids(clicks(WEB))], part=WEB, cause=ON_WEB),
    World(
        "mangled-on-web-midway",
        faults=[mangle_ids(clicks(WEB, since=2 * HOUR))],
        part=WEB,
        negative_rate=0.1,
        cause=ON_WEB,
        broken_since=2 * HOUR,
    ),
    World(
        "third-mangled-midway",
        faults=[mangle_ids(clicks(share=1 / 3, since=2 * HOUR))],
        cause=UNMATCHED,
        broken_since=2 * HOUR,
    ),
    Uneven(
        "all-mangled-midway",
        faults=[mangle_ids(clicks(since=2 * HOUR))],
        cause=UNMATCHED,
        broken_since=2 * HOUR,
    ),
    World(
        "third-mangled",
        faults=[mangle_ids(clicks(share=1 / 3))],
        undecidable="no part and no time lacks clicks, so it looks like a lower rate with bots",
    ),
    World(
        "web-mostly-mangled",
        faults=[mangle_ids(clicks(WEB, share=0.9))],
        part=WEB,
        undecidable="it has the counts of `bots-and-dull-campaign`",
    ),
    World(
        "macro-mended",
        faults=[leave_macro(clicks(WEB, since=HOUR, lasting=2 * HOUR))],
        part=WEB,
        duration=12 * HOUR,
        tick=5 * MINUTE,
        cause=ON_WEB,
    ),
    World("third-unreadable", faults=[truncate(clicks(share=1 / 3))], cause=UNREADABLE),
    Sparse("uploaded-hourly", faults=[upload(clicks(), every=HOUR)], cause=GRACE),
    Sparse(
        "uploaded-hourly-sparser",
        faults=[upload(clicks(), every=HOUR)],
        clicks_a_day=288,
        duration=DAY,
        tick=5 * MINUTE,
        cause=GRACE,
    ),
    Purchases(
        "beyond-the-window",
        window=10 * MINUTE,
        delay=3 * HOUR,
        duration=12 * HOUR,
        tick=5 * MINUTE,
        cause=WINDOW,
    ),
    World(
        "stamped-hourly",
        faults=[stamp_by_job(clicks(), every=HOUR, taking=MINUTE)],
        cause=WINDOW,
    ),
    World(
        "late-unless-clicked",
        faults=[upload(impressions(unclicked(IOS)), every=30 * MINUTE)],
        part=IOS,
        cause=GRACE,
    ),
    Flooded("flood"),
    Flooded("flood-killed", kills=KILLS),
    Flooded("flood-on-slates", slate=20, click_rate=0.03, negative_rate=0.1),
    Flooded(
        "flood-on-all",
        faults=[flood(everything, since=2 * HOUR, lasting=20 * MINUTE, share=0.25)],
        part=everything,
    ),
    Uneven("leak-killed", faults=[leak(LEAK, since=0)], kills=KILLS, cause=LEAK),
    Uneven(
        "leak-midway-killed",
        faults=[leak(LEAK, since=2 * HOUR)],
        kills=KILLS,
        broken_since=2 * HOUR,
        most_harm=1.5,
    ),
    Uneven(
        "hour-lost-killed",
        faults=[lose(clicks(since=2 * HOUR, lasting=HOUR))],
        kills=KILLS,
        duration=5 * HOUR,
        cause=OUTAGE,
    ),
    NightlyPilot("pilot-mangled-on-web", faults=[mangle_ids(clicks(WEB))], part=WEB, cause=ON_WEB),
    BrieflyMangled("briefly-mangled"),
    BrieflyMangled("briefly-mangled-accepted", accepts=[82 * MINUTE]),
]

WORLDS = {world.name: world for world in SOUND + SURPRISING + BROKEN}
