"""Given and family names that are common somewhere, and are seldom a place or a plain word."""

_GIVEN = """
aaron abdul adam adrian ahmad ahmed aisha akira alan albert alejandro aleksandr alessandro alex
alexander alexandra alexei ali alice alicia amanda amelia amina amir amit amy ana ananya andrea
andreas andrew andrzej angela anil anita ann anna anne anthony antonio arjun arthur ashley ayse
barbara ben benjamin betty bob brandon brenda brian bruno camila camille carl carlos carmen carol
caroline catherine charles chiara chinedu chloe chris christian christina christine christopher
claire clara claudia cynthia daniel daniela dave david deborah deepak dennis diana diego dmitri
donald donna dorothy douglas edward elena elizabeth ella emily emma eric erik erin ethan eva fatima
felix fernando francesca francesco francisco frank gabriel gary george giovanni giulia giuseppe
greg gregory hannah hans haruto hassan heather heidi helen henry hiroshi hugo hussein ian ibrahim
igor ines ingrid irina isabel isabella ivan jack jacob james jan jane janet jason javier jean
jeffrey jennifer jeremy jessica joao joe johan john jonas jonathan jorge jose joseph joshua juan
judy julia julie jurgen justin karen katarzyna kate katherine kathleen keith kelly kenji kenneth
kevin kimberly klaus kwame lars laura lauren lea lena leon liam linda lisa luca lucas lucia lucy
luis lukas manuel marco margaret maria marie mario mark marta martin mary mateo matteo matthew
mehmet mei melissa mia michael michelle miguel mike mohamed mohammed monica muhammad mustafa nancy
natalia nathan neha nicholas nicolas nicole nina noah olga oliver olivia omar oscar pablo pamela
patricia patrick paul paula pedro peter petra pierre piotr pooja priya rachel rafael rahul raj
rajesh ravi rebecca ricardo richard robert roberto ronald ruth ryan sabine samantha samuel sandra
sanjay sara sarah scott sean sebastian sergei sharon simon sofia sophia sophie stefan stephanie
stephen steve steven sunil susan sven takashi tatiana thomas tim timothy tom tyler ursula victor
vladimir walter wei william wolfgang yuki yusuf zeynep zoe
"""
_FAMILY = """
adams allen alvarez anderson andersson becker bernard bianchi chen choi clark costa davies davis
diaz dubois evans fernandez ferreira fischer garcia gomez gonzalez gupta hansen harris hernandez
hoffmann huang ivanov jensen johansson johnson jones kaya khan kim kowalski kumar lee lewis li liu
lopez martinez meyer miller moore muller murphy nakamura nguyen nielsen novak nowak okafor oliveira
patel pereira perez petrov ramirez roberts robinson rodriguez rossi russo sanchez sato schmidt
schneider sharma silva singh smith tanaka taylor thompson torres tran wagner walker wang watanabe
weber williams wilson wright wu yamamoto yang yilmaz zhang zhao
"""
COMMON_NAMES = frozenset((_GIVEN + _FAMILY).split())
